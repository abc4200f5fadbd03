"""Building, proving and running an ONNX model."""

import dataclasses
import shutil
import tomllib

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

import inlay
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from tests.support.commands import cli, cli_json
from tests.support.folders import snapshot
from tests.support.networks import (
    BEST_PLACE,
    build,
    first_sample,
    perceptron,
    saved,
    small_cnn,
    with_cpu_middle,
    with_dynamic_axes,
    worst_sqnr,
)
from tests.support.vendors import needs_emulator


@pytest.mark.compiler
def test_the_commands_from_build_to_export(tmp_path):
    model, bundle, out = saved(with_cpu_middle, tmp_path), tmp_path / "bundle", tmp_path / "out.npz"
    samples = model.with_suffix(".npz")
    built = cli_json(
        "build", model, "--target", "x-elite", "--precision", "w8a16", "--calibration", samples, "-o", bundle
    )
    (fallback,) = built["placement"]["fallbacks"]
    assert (fallback["name"], fallback["op"], fallback["place"]) == ("Asinh4", "Asinh", "cpu")
    assert "no such operator" in fallback["reason"]
    assert (built["placement"]["partitions"], built["sample"]["ran_on"]) == (2, BEST_PLACE)

    verified = cli_json("verify", bundle, "--input", samples, "--on", BEST_PLACE, "--min-sqnr", 90, status=1)
    (output,) = verified["outputs"]
    assert cli("run", bundle, "--input", samples, "--output", out, "--on", BEST_PLACE).returncode == 0
    original = ort.InferenceSession(model)
    ours, expected = (
        np.load(out)[output["name"]],
        np.stack([original.run(None, {"x0": x})[0] for x in np.load(samples)["x0"]]),
    )
    signal, noise = (np.square(each).sum(axis=(1, 2)) for each in (expected, ours - expected))
    by_sample = noise / np.maximum(signal, np.median(signal))
    assert 25 < output["sqnr_db"] == pytest.approx(-10 * np.log10(by_sample.mean()), abs=0.01)
    assert output["cosine"] == pytest.approx(
        (ours * expected).sum() / np.linalg.norm(ours) / np.linalg.norm(expected), abs=1e-5
    )
    assert output["top1"] == (ours.argmax(-1) == expected.argmax(-1)).mean()
    assert cli_json("bench", bundle)["estimate"]["cycles"] > 0

    assert compile_bundle(bundle, "8-gen-3").placement.fallbacks[0].name == "Asinh4"
    assert tomllib.loads((bundle / "recipe.toml").read_text())["target"] == "snapdragon-8-gen-3"
    export(bundle, tmp_path / "app", "cpu")
    assert np.allclose(inlay.Session(tmp_path / "app").run(first_sample(model))[output["name"]], ours[0], atol=0.01)


@pytest.mark.slow
@needs_emulator
def test_one_graph_runs_from_the_binary_that_ships(tmp_path):
    model = saved(small_cnn, tmp_path)
    export(build(model).output, tmp_path / "app", "device")
    verified = inlay.verify(tmp_path / "app", reference=model, input=model.with_suffix(".npz"), on="emulator")
    assert (verified.files, verified.layers) == (("npu_model.onnx",), ())
    assert verified.outputs[0].sqnr_db > 35


@pytest.mark.slow
def test_outputs_of_varying_length_are_filled_up(tmp_path):
    model = saved(lambda s: s.op("NonZero", s.op("Greater", s.input([9]), 0.0)), tmp_path)
    done = cli("run", build(model).output, "--input", model.with_suffix(".npz"), "--output", tmp_path / "out.npz")
    lengths = (np.load(model.with_suffix(".npz"))["x0"] > 0).sum(axis=1)
    assert "differs in size" in done.stderr
    assert np.load(tmp_path / "out.npz")["NonZero1_0.shape"][:, 1].tolist() == lengths.tolist()


@pytest.mark.slow
def test_with_no_data_it_is_fp16_or_it_asks(tmp_path):
    model = saved(small_cnn, tmp_path)
    built = build(model, calibration=None, precision="auto")
    assert (built.precision, built.calibration_samples) == ("fp16", 0)
    assert "made-up" in built.sample.data
    assert worst_sqnr(built, model.with_suffix(".npz")) > 50
    for options in ({"precision": "w8a8"}, {"precision": "auto", "target": "8cx-gen-3"}):
        with pytest.raises(inlay.InputError, match="--calibration"):
            build(model, calibration=None, **options)
    with pytest.raises(inlay.InputError, match="no fp16"):
        compile_bundle(built.output, "8cx-gen-3")


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("activations", "per_channel"), [("QUInt8", True), ("QInt8", False), ("QUInt16", False)])
def test_a_qdq_model_keeps_its_parameters_and_needs_no_data(activations, per_channel, tmp_path):
    model, qdq = saved(small_cnn, tmp_path, opset=17), tmp_path / "qdq.onnx"
    samples = iter({"x0": x} for x in np.load(model.with_suffix(".npz"))["x0"])
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)})()
    kind = quantization.QuantType[activations]
    quantization.quantize_static(model, qdq, reader, activation_type=kind, per_channel=per_channel)
    built = build(qdq, calibration=None, precision="auto", target="8cx-gen-3")
    assert (built.precision, built.placement.fallbacks) == ("w8a16" if "16" in activations else "w8a8", ())

    def scales(path):
        graph = onnx.load(path).graph
        names = {node.input[1] for node in graph.node if node.op_type == "DequantizeLinear"}
        return {
            float(x)
            for each in graph.initializer
            if each.name in names
            for x in onnx.numpy_helper.to_array(each).ravel()
        }

    assert scales(tmp_path / "bundle/portable/npu_qdq.onnx") == scales(qdq)
    assert worst_sqnr(built, model.with_suffix(".npz"), on="cpu") > 80
    assert worst_sqnr(built, model.with_suffix(".npz")) > 30


@pytest.mark.slow
def test_a_node_that_fails_the_whole_graph_is_found_by_bisection(tmp_path, without_rules):
    def make(s):
        y = s.input([1, 3, 3, 7, 5])
        y = s.op("Pad", s.op("Abs", s.op("Sigmoid", y)), [0, 0, 0, 0, 2, 0, 0, 1, 0, 1], mode="edge")
        return s.op("Exp", s.op("Mul", y, y))

    model = saved(make, tmp_path)
    (fallback,) = inlay.check(model, target="x-elite", precision="w8a16", ask_compiler=True).after_build.fallbacks
    assert (fallback.name, fallback.rule) == ("Pad2", "compiler")
    assert "code: 1002" in fallback.reason
    built = build(model)
    assert [node.name for node in built.placement.fallbacks] == ["Pad2"]
    assert '"Pad2"' in built.warnings[0]
    assert worst_sqnr(built) > 40


@pytest.mark.compiler
def test_shapes_and_models_share_their_weights(tmp_path):
    model = saved(lambda s: perceptron(s, width=512), tmp_path)
    alone = build(model).bytes
    other = saved(lambda s: s.op("Sigmoid", perceptron(s, rows=7, width=512)), tmp_path, "other")
    with_dynamic_axes(model, "rows", 512)
    sources = [model.with_suffix(".npz"), other.with_suffix(".npz")]
    built = inlay.build(
        [model, other],
        target="x-elite",
        output=tmp_path / "all",
        precision="w8a16",
        shape=["rows=4", "rows=9"],
        calibration=sources,
    )
    assert [graph.inputs["x0"] for graph in built.graphs] == [(4, 512), (9, 512), (7, 512)]
    assert built.bytes.portable < 1.1 * alone.portable
    assert built.bytes.binaries < 1.3 * alone.binaries
    assert built.bytes.saved_by_sharing >= 4 * 512**2

    session, original = inlay.Session(built.output, on=BEST_PLACE), ort.InferenceSession(model)
    for rows in (4, 9):
        x = np.random.default_rng(0).normal(size=(rows, 512))
        (ours,) = session.run({"x0": x}).values()
        assert np.allclose(ours, original.run(None, {"x0": x.astype(np.float32)})[0], atol=0.3)
    assert list(session.run(first_sample(other))) == ["Sigmoid4_0"]
    with pytest.raises(ValueError, match=r"\[5, 512\].*takes.*\[4, 512\]"):
        session.run({"x0": np.zeros((5, 512))})


@pytest.mark.slow
def test_graphs_with_the_same_inputs_are_chosen_by_name(tmp_path):
    (tmp_path / "again").mkdir()
    models = [saved(perceptron, tmp_path), saved(lambda s: s.op("Abs", s.input([4, 64])), tmp_path / "again")]
    session = inlay.Session(inlay.build(models, target="x-elite", output=tmp_path / "bundle").output)
    with pytest.raises(ValueError, match="model, model-2"):
        session.run(first_sample(models[0]))
    assert list(session.run(first_sample(models[0]), graph="model-2")) == ["Abs0_0"]
    with pytest.raises(ValueError, match="int64, and the model takes float32"):
        session.run({"x0": np.zeros((4, 64), np.int64)}, graph="model")
    with pytest.raises(ValueError, match="takes arrays"):
        session.generate("hello")


RECIPE = """
model = "model.onnx"
target = "8-gen-3"
calibration = "model.npz"
precision = "w8a8"

[[nodes]]
match = "Conv*"
precision = "w8a16"

[[nodes]]
op = "GlobalAveragePool"
place = "cpu"

[cut]
outputs = ["Flatten5_0"]
at = ["Relu1_0"]
"""


@pytest.mark.compiler
def test_a_recipe_steers_the_build_and_the_bundles_own_rebuilds_it(tmp_path):
    saved(small_cnn, tmp_path)
    (tmp_path / "recipe.toml").write_text(RECIPE)
    built = inlay.build(recipe=tmp_path / "recipe.toml", output=tmp_path / "first", target="x-elite")
    assert (built.target, built.operators) == ("snapdragon-x-elite", {"w8a16": 2, "w8a8": 3})
    assert [(node.op, node.rule) for node in built.placement.fallbacks] == [("GlobalAveragePool", "recipe")]
    assert built.graphs[0].stages == ("npu", "npu", "cpu", "npu")
    assert [(score.name, score.sqnr_db > 30) for score in inlay.verify(built.output).outputs] == [("Flatten5_0", True)]
    moved = shutil.copy(tmp_path / "first/recipe.toml", tmp_path / "first.toml")
    again = inlay.build(recipe=moved, output=tmp_path / "second")
    assert dataclasses.replace(again, output=built.output, seconds=built.seconds) == built
    first, second = (snapshot(tmp_path / name / "portable") for name in ("first", "second"))
    assert first == second


@pytest.mark.slow
def test_a_cut_can_start_inside_the_model(tmp_path):
    (tmp_path / "recipe.toml").write_text('[cut]\ninputs = "Relu1_0"\n')
    built = build(saved(small_cnn, tmp_path), recipe=tmp_path / "recipe.toml", calibration=None, precision="fp16")
    assert built.graphs[0].inputs == {"Relu1_0": (1, 8, 16, 16)}
    assert worst_sqnr(built) > 50


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('precison = "w8a8"', '"precison" is not a setting'),
        ('[[nodes]]\nmatch = "Cnov*"\nplace = "cpu"', 'no node matches "Cnov'),
        ('[[nodes]]\nmatch = "*"', "needs either a precision"),
        ('[cut]\noutputs = ["Relu1"]', 'its output is "Relu1_0"'),
        ("context_length = 8", "does not take --context-length"),
        ("[cut", "not valid TOML"),
    ],
)
def test_a_bad_recipe(text, message, tmp_path):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(inlay.InputError, match=message):
        build(saved(small_cnn, tmp_path), recipe=tmp_path / "recipe.toml")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_a_language_model_is_rebuilt_from_its_recipe(built, tmp_path):
    again = inlay.build(recipe=f"{built.output}/recipe.toml", output=tmp_path / "again")
    assert (again.context_length, again.bytes) == (built.context_length, built.bytes)
    with pytest.raises(ValueError, match="language model"):
        inlay.Session(again.output).run({})
