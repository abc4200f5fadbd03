"""Names of tensors and of files may hold any character."""

import os
import sys

import onnx_ir as ir
import pytest

from tests.support.commands import cli_json
from tests.support.networks import build, perceptron, saved, worst_sqnr
from tests.support.vendors import needs_micro


def two_products(s):
    return s.op("MatMul", s.op("MatMul", s.input([4, 16]), s.weight(16, 16)), s.weight(16, 16))


@pytest.mark.compiler
@needs_micro
def test_an_ethos_u_bundle_has_its_layers_whatever_its_tensors_are_called(tmp_path):
    path = saved(two_products, tmp_path)
    model = ir.load(path)
    for node, name, output in zip(model.graph, ("one", "two"), ('"a,b%2C', "a\nb é"), strict=True):
        node.name = name
        node.outputs[0].name = output
    ir.save(model, path)
    built = build(path, target="ethos-u55-128", precision="w8a8")
    layers = cli_json("bench", built.output, "--layers")["layers"]
    assert sorted(layer["name"] for layer in layers) == ["one", "two"]
    assert all(layer["cycles"] > 0 for layer in layers)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has file names that are not Unicode")
def test_a_model_whose_file_name_is_latin_1_builds_and_verifies(tmp_path):
    path = saved(perceptron, tmp_path, name=os.fsdecode("modèle".encode("latin-1")), opset=17)
    built = build(path)
    assert worst_sqnr(built, on="cpu") > 35
