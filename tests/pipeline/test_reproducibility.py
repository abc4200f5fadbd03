"""Two builds of one model write the same files, whatever differs between their processes."""

import os
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from inlay.files import sha256
from inlay.graph.join import joined
from inlay.quantize.gptq import Gptq
from tests.support import networks
from tests.support.instances import Sketch

BUILD = """
import sys, inlay
model, samples, output = sys.argv[1:]
inlay.build(model, target="x-elite", calibration=samples, precision="w8a16", output=output)
"""


def masked_attention(s, tokens=8, width=32):
    states = s.input([1, tokens, width])
    mask = s.op("Cast", s.input([1, 1, tokens], np.int64, low=0, high=2), to=ir.DataType.FLOAT)
    queries = s.op("MatMul", states, s.weight(width, width, spread=0.02))
    keys = s.op("MatMul", states, s.weight(width, width, spread=0.02))
    scores = s.op("MatMul", queries, s.op("Transpose", keys, perm=[0, 2, 1]))
    scores = s.op("Add", scores, s.op("Mul", s.op("Sub", 1.0, mask), -1e9))
    attended = s.op("MatMul", s.op("Softmax", scores), states)
    return s.op("Add", s.op("MatMul", attended, s.weight(width, width)), s.weight(width))


def portable_files(model, folder, **environment):
    environment = os.environ | {"INLAY_CACHE_DIR": str(folder / "cache"), **environment}
    arguments = [model, model.with_suffix(".npz"), folder / "bundle"]
    subprocess.run([sys.executable, "-c", BUILD, *arguments], env=environment, check=True)
    return {file.name: sha256(file) for file in (folder / "bundle/portable").iterdir()}


@pytest.mark.slow
def test_two_processes_write_the_same_portable_files(tmp_path):
    model = networks.saved(masked_attention, tmp_path)
    first = portable_files(model, tmp_path / "first", PYTHONHASHSEED="1", OPENBLAS_NUM_THREADS="1")
    second = portable_files(model, tmp_path / "second", PYTHONHASHSEED="2", OPENBLAS_NUM_THREADS="2")
    assert "weights.data" in first
    assert first == second


def test_weights_are_rounded_on_one_blas_thread(monkeypatch, tmp_path, empty_cache):
    """More threads change only about one channel in a thousand, so a small model's files would not show them."""

    class SeenError(Exception):
        pass

    def report_threads(*_):
        raise SeenError({pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})

    monkeypatch.setattr(Gptq, "round", report_threads)
    with threadpool_limits(2, user_api="blas"), pytest.raises(SeenError) as seen:
        networks.build(networks.saved(networks.perceptron, tmp_path))
    assert seen.value.args == ({1},)


def test_a_joined_model_lists_its_operator_sets_in_the_order_of_its_stages(tmp_path):
    """In the order of a set, the file would follow the process's hash seed."""
    domains = [f"vendor.{letter}" for letter in "abcdefgh"]
    sketch = Sketch(0)
    value = sketch.input([4])
    for domain in domains:
        value = sketch.op("Custom", value, domain=domain)
    sketch.save(value, tmp_path / "stage.onnx")
    assert list(joined(tmp_path, ["stage.onnx"], ["x0"], [value.name]).opset_imports) == domains
