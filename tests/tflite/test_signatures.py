"""A TFLite file's signatures, with LiteRT's own signature runners as the judge."""

import numpy as np
import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.graph.closeness import sqnr_db
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.schema import packed, schema, unpacked
from tests.support.commands import cli_json
from tests.support.tflite_files import FileSketch
from tests.support.vendors import needs_micro

pytestmark = needs_micro


def difference(d):
    """Its two inputs have one shape, so only their names tell them apart."""
    x = d.op("SUB", d.input(1, 16), d.input(1, 16), kind="Sub")
    return d.op("FULLY_CONNECTED", x, d.weight(4, 16), d.weight(4), kind="FullyConnected")


def widening(d):
    return d.op("FULLY_CONNECTED", d.input(1, 4), d.weight(16, 4), d.weight(16), kind="FullyConnected")


def with_signatures(folder, **makers):
    """A file with a subgraph for each maker, and for each an .npz by the signature's names, which are a, b and y."""
    whole = None
    for number, (name, make) in enumerate(makers.items()):
        make(d := FileSketch(number))
        part = unpacked(to_bytes(d.file))
        graph = part.subgraphs[0]
        inputs = [schema().TensorMapT(key, int(index)) for key, index in zip("ab", graph.inputs, strict=False)]
        outputs = [schema().TensorMapT("y", int(graph.outputs[0]))]
        np.savez(folder / f"{name}.npz", **dict(zip("ab", d.samples.values(), strict=False)))
        if whole is None:
            whole = part
            whole.signatureDefs = []
            subgraph = 0
        else:
            for tensor in graph.tensors:
                tensor.buffer += len(whole.buffers)
            for operator in graph.operators:
                operator.opcodeIndex += len(whole.operatorCodes)
            whole.buffers += part.buffers
            whole.operatorCodes += part.operatorCodes
            subgraph = len(whole.subgraphs)
            whole.subgraphs.append(graph)
        whole.signatureDefs.append(schema().SignatureDefT(inputs, outputs, name, subgraph))
    (folder / "model.tflite").write_bytes(packed(whole, 4096))
    return folder / "model.tflite"


def build(model, *samples, **options):
    data = [model.with_name(f"{name}.npz") for name in samples]
    return inlay.build(model, target="imxrt700", calibration=data, output=model.with_name("bundle"), **options)


def first_run(model, signature):
    from ai_edge_litert.interpreter import Interpreter

    sample = {name: array[0] for name, array in np.load(model.with_name(f"{signature}.npz")).items()}
    return sample, Interpreter(str(model)).get_signature_runner(signature)(**sample)["y"]


def test_inputs_and_outputs_go_by_either_name(tmp_path):
    model = with_signatures(tmp_path, main=difference)
    built = build(model, "main")
    sample, expected = first_run(model, "main")
    with inlay.Session(built.output) as session:
        by_signature = session.run(sample)
        by_tensors = session.run({"in0": sample["a"], "in1": sample["b"]})
    assert (list(by_signature), list(by_tensors)) == (["y"], ["model/fully_connected_1:0"])
    assert sqnr_db(by_signature["y"], expected) > 30
    np.testing.assert_equal(*by_tensors.values(), by_signature["y"])

    np.savez(tmp_path / "tensors.npz", in0=sample["a"], in1=sample["b"])
    for data, name in (("main", "y"), ("tensors", "model/fully_connected_1:0")):
        cli_json("run", built.output, "--input", tmp_path / f"{data}.npz", "-o", tmp_path / "out.npz")
        assert list(np.load(tmp_path / "out.npz")) == [name]


def test_an_input_is_fixed_by_its_signature_s_name(tmp_path):
    result = inlay.check(with_signatures(tmp_path, main=difference), target="x-elite", set={"b": [0.0] * 16})
    assert result.after_build.rewrites["no_ops"] == 1


def test_each_signature_is_a_graph(tmp_path):
    model = with_signatures(tmp_path, encode=difference, decode=widening)
    built = build(model, "encode", "decode")
    assert ([graph.name for graph in built.graphs], built.verdict) == (["encode", "decode"], "good")
    with inlay.Session(built.output) as session:
        for name in ("encode", "decode"):
            sample, expected = first_run(model, name)
            assert sqnr_db(session.run(sample)["y"], expected) > 30
    assert {score.graph for score in inlay.verify(built.output).outputs} == {"encode", "decode"}
    again = inlay.build(recipe=tmp_path / "bundle/recipe.toml", output=tmp_path / "again")
    assert again.graphs == built.graphs


def test_a_signature_that_cannot_be_built_is_named(tmp_path):
    model = with_signatures(tmp_path, encode=difference, decode=widening)
    with pytest.raises(inlay.InputError, match='no samples fit the signature "encode"'):
        build(model, "decode")
    with pytest.raises(inlay.InputError, match='no signature "code"'):
        build(model, "decode", signature="code")
    with pytest.raises(inlay.InputError, match="there are encode, decode"):
        inlay.check(model, target="imxrt700")
    assert len(inlay.check(model, target="imxrt700", signature="decode").nodes) == 1
    built = build(model, "decode", signature="decode")
    assert inlay.verify(built.output).verdict == "good"


def test_a_bundle_whose_recipe_names_no_signature_is_of_the_first(tmp_path):
    model = with_signatures(tmp_path, encode=difference, decode=widening)
    bundle = Bundle.open(build(model, "encode", signature="encode").output)
    recipe = {key: value for key, value in bundle.manifest.recipe.items() if key != "signature"}
    (bundle.folder / "inlay.json").write_text(bundle.manifest.changed(recipe=recipe).model_dump_json())
    assert inlay.verify(bundle.folder).verdict == "good"


def test_signatures_that_share_variables_are_refused(tmp_path):
    def counter(d):
        x = d.input(1, 4)
        handle = Tensor("handle", "resource", ())
        options = {"container": "", "sharedName": "total"}
        d.file.operators.append(Operator("VAR_HANDLE", [], [handle], "VarHandleOptions", options))
        d.file.operators.append(Operator("ASSIGN_VARIABLE", [handle, x], []))
        d.file.outputs = [Tensor("total", "float32", x.shape)]
        d.file.operators.append(Operator("READ_VARIABLE", [handle], d.file.outputs))

    with pytest.raises(inlay.InputError, match=r'signatures "add", "reset" of model.tflite use its variables'):
        build(with_signatures(tmp_path, add=counter, reset=counter), "add")
