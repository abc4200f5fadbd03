"""What people's TFLite files hold beside plain layers: state, other operators, and other integers."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import inlay
from inlay.backends.ethos_u import compile as vela
from inlay.backends.micro import layers
from inlay.backends.tflite_runtimes.choice import open_tflite
from inlay.graph.closeness import EXACT_DB, sqnr_db
from inlay.quantize.compensation import compensated_weight
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.objects import Operator, Tensor
from tests.support import untouched_files as files
from tests.support.commands import cli, cli_json
from tests.support.networks import all_samples
from tests.support.tflite_files import DRAFTS, FileSketch, classifier, keras_flatten, saved
from tests.support.vendors import needs_micro, needs_tflm

pytestmark = needs_micro
U55 = "ethos-u55-128"


@pytest.fixture(autouse=True)
def without_trials(monkeypatch):
    """These files are sound, and a process to try each is slow."""
    monkeypatch.setattr("inlay.backends.tflite_runtimes.trial.run_module", lambda *_: "")


def build(model, target=U55, output="bundle", **options):
    data = model.with_name("model.npz")
    return inlay.build(model, target=target, output=model.with_name(output), **{"calibration": data, **options})


def int8_file(model, output="bundle"):
    return next(model.with_name(output).glob("portable/*.tflite"))


def quantized(make, folder, **options):
    """A file as a converter would have quantized it."""
    model = saved(make, folder)
    build(model, output="first", **{"target": "imxrt700", **options})
    return shutil.copy(int8_file(model, "first"), folder / "quantized.tflite")


def source_outputs(model, *, cleared=False):
    session, runs = open_tflite(model.name, model.read_bytes()), []
    for sample in all_samples(model.with_name("model.npz")):
        runs.append(session.run(sample)[session.output_names[0]])
        if cleared:
            session.reset()
    return np.stack(runs)


def outputs(session, model):
    return np.stack([next(iter(session.run(each).values())) for each in all_samples(model.with_name("model.npz"))])


STATEFUL = {
    "lstm": (lambda d: files.lstm(d, 1), [], "int16"),
    "unclipped lstm": (lambda d: files.lstm(d, 1, cell_clip=0.0), [], "int16"),
    "svdf": (files.svdf, ["SVDF"], "int16"),
    "variable": (files.streaming, ["ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"], "int8"),
}


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", STATEFUL)
def test_a_float_model_with_state_is_quantized_and_keeps_it_until_a_reset(name, tmp_path):
    make, on_cpu, state_type = STATEFUL[name]
    model = saved(make, tmp_path)
    built = build(model)
    assert (built.verdict, sorted(each.op for each in built.placement.fallbacks)) == ("good", on_cpu)
    types = {tensor.dtype for tensor in load(int8_file(model)).tensors if tensor.bytes}
    assert ("float32" in types, state_type in types) == (False, True)
    carried, cleared = source_outputs(model), source_outputs(model, cleared=True)
    assert sqnr_db(cleared, carried) < 12
    with inlay.Session(built.output) as session:
        first = outputs(session, model)
        assert sqnr_db(first, carried) > 30
        assert not np.array_equal(outputs(session, model), first)
        session.reset()
        np.testing.assert_equal(outputs(session, model), first)
    scores = [inlay.verify(built.output, state=state).outputs[0].sqnr_db for state in (None, "carry", "clear")]
    assert scores[0] == scores[1] != scores[2] > 20


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "by_default"), [(1, "carry"), (5, "clear")])
def test_run_clears_state_between_whole_sequences_and_says_so(steps, by_default, tmp_path):
    model = saved(lambda d: files.lstm(d, steps), tmp_path)
    arguments = "run", build(model).output, "--input", tmp_path / "model.npz", "-o", tmp_path / "out.npz"
    for state in (None, "carry", "clear"):
        warnings = cli_json(*arguments, *(("--state", state) if state else ()))["warnings"]
        (ours,) = np.load(tmp_path / "out.npz").values()
        assert sqnr_db(ours, source_outputs(model, cleared=(state or by_default) == "clear")) > 25
        assert bool(warnings) == (state is None and by_default == "clear")


def test_state_is_no_option_for_a_model_that_has_none(network):
    with pytest.raises(inlay.InputError, match="keeps no state"):
        inlay.verify(network[0], state="clear")
    with inlay.Session(network[0]) as session:
        before = session.run(network[1][0])
        session.reset()
        np.testing.assert_equal(session.run(network[1][0]), before)


@pytest.mark.slow
def test_variables_get_their_first_values_before_they_are_read(tmp_path):
    build(saved(files.streaming, tmp_path))
    compiled = load(tmp_path / "bundle/npu_model.tflite")
    assert compiled.operators[0].code == "CALL_ONCE"
    start = compiled.subgraphs[0].operators[-1].inputs[1]
    np.testing.assert_allclose(start.weight().real(), 0.75, atol=0.01)
    (recipe := tmp_path / "recipe.toml").write_text('[cut]\noutputs = "model/concatenation_3:0"')
    with pytest.raises(inlay.InputError, match="reads a variable"):
        build(tmp_path / "model.tflite", recipe=recipe)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make", "op", "rule"),
    [
        (files.loop, "WHILE", "control_flow"),
        (lambda d: files.svdf(d, activation=0), "SVDF", "stateful_layer"),
        (files.detector, "TFLite_Detection_PostProcess", "custom_operator"),
        (
            lambda d: files.dense(d, d.op("CUMSUM", d.image(), 2, kind="Cumsum", reverse=True)),
            "CUMSUM",
            "passed_through",
        ),
        (lambda d: d.op("CAST", DRAFTS["largest"](d)), "CAST", "passed_through"),
    ],
)
def test_an_operator_that_is_not_read_is_passed_through_with_its_options(make, op, rule, tmp_path):
    model = saved(make, tmp_path)
    built = build(model, precision="w8a8")
    assert [(each.op, each.rule) for each in built.placement.fallbacks] == [(op, rule)]
    before, after = (
        next(each for each in load(path).operators if each.code == op) for path in (model, int8_file(model))
    )
    assert (after.options, after.custom_options) == (before.options, before.custom_options)
    assert [tensor.dtype for tensor in after.activations] == [tensor.dtype for tensor in before.activations]
    assert min(score.median_sample_db for score in inlay.verify(built.output).outputs) > 25


@pytest.mark.slow
def test_a_cut_may_end_behind_an_operator_that_is_passed_through(tmp_path):
    model = saved(files.lstm, tmp_path)
    (tmp_path / "recipe.toml").write_text('[cut]\noutputs = "lstm"')
    (score,) = build(model, recipe=tmp_path / "recipe.toml").sample.outputs
    assert (score.name, 25 < score.sqnr_db < 60) == ("lstm", True)


@pytest.mark.slow
def test_an_operator_of_the_users_own_builds_and_is_called_unproved(tmp_path):
    def make(d):  # It has the name of one of ONNX's.
        files.custom(d, "Sin", [classifier(d)], [files.floats("y", 1, 5)], b"\x01\x02")

    model = saved(make, tmp_path)
    built = build(model)
    assert (built.verdict, 'custom operator "Sin"' in built.verdict_reason) == ("unchecked", True)
    assert [(each.name, each.op) for each in built.placement.fallbacks] == [("y", "Sin")]
    assert load(tmp_path / "bundle/npu_model.tflite").operators[-1].custom_options == b"\x01\x02"
    assert built.estimate.arena_measured is False
    with pytest.raises(inlay.VendorError, match="only your firmware has a kernel"):
        inlay.Session(built.output)
    warnings = cli_json("export", built.output, "-o", tmp_path / "kit", "--for", "device")["warnings"]
    assert [each.split(" ", 3)[-1][:18] for each in warnings] == ["no test of model: ", "has no kernel for "]


@pytest.mark.slow
def test_what_firmware_lacks_stops_the_build_by_name(tmp_path):
    model = saved(lambda d: d.op("SIGN", d.image()), tmp_path)
    message = 'node "model/sign_1:0" of model.tflite stays on the CPU, and TensorFlow Lite Micro has no SIGN.'
    assert message in inlay.check(model, target="imxrt700").warnings[0]
    done = cli("build", model, "--target", U55, "--calibration", tmp_path / "model.npz", "-o", tmp_path / "bundle")
    assert (done.returncode, message in done.stderr, (tmp_path / "bundle").exists()) == (2, True, False)


@pytest.mark.slow
@needs_tflm
def test_what_only_a_run_on_tflm_shows_stops_the_build_too(tmp_path):
    with pytest.raises(inlay.InputError, match=r'"lstm" \(UNIDIRECTIONAL_SEQUENCE_LSTM\).*Micro cannot run it'):
        build(saved(lambda d: files.lstm(d, peepholes=True), tmp_path), "imxrt700")


@pytest.mark.parametrize(
    ("make", "precision"),
    [(files.lstm, "w8a8"), (files.streaming, "w8a8"), (classifier, "w8a16"), (files.uint8_network, None)],
)
@pytest.mark.slow
def test_a_quantized_file_does_no_worse_than_with_vela_alone(make, precision, tmp_path):
    model = quantized(make, tmp_path, target=U55, precision=precision) if precision else saved(make, tmp_path)
    built = build(model, calibration=None)
    alone, _ = vela.compile_file(model, tmp_path / "alone.tflite", inlay.Target.load(U55))
    assert built.estimate.cycles <= alone.cycles
    compiled = next((tmp_path / "bundle").glob("npu_*"))
    ours, theirs = ([each.code for each in load(path).operators] for path in (compiled, tmp_path / "alone.tflite"))
    assert ours == theirs
    with inlay.Session(built.output) as session:
        np.testing.assert_equal(outputs(session, model), source_outputs(model))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("last", "target"), [("DEPTH_TO_SPACE", U55), (None, "imxrt700")])
def test_a_uint8_file_that_the_npu_does_not_take_whole_becomes_int8(last, target, tmp_path):
    model = saved(lambda d: files.uint8_network(d, last), tmp_path)
    built = build(model, target, calibration=None)
    file = load(int8_file(model))
    assert [tensor.dtype for tensor in file.inputs] == ["uint8"]
    assert {tensor.dtype for tensor in file.tensors if tensor not in file.inputs} == {"int8", "int32"}
    assert any("were rounded again" in warning for warning in built.warnings)
    assert inlay.verify(built.output, input=tmp_path / "model.npz").outputs[0].sqnr_db > 25


@pytest.mark.slow
@pytest.mark.parametrize("calibrates", [False, True])
def test_a_channel_that_fits_in_int8_keeps_its_very_weights(calibrates, tmp_path):
    model = saved(files.uint8_network, tmp_path)
    build(model, "imxrt700", calibration=tmp_path / "model.npz" if calibrates else None)
    before, after = (load(file).operators[-1].inputs[1] for file in (model, int8_file(model)))
    centred = before.data.astype(int) - before.zero_point
    fits = np.abs(centred).max(axis=(1, 2, 3)) <= 127
    assert fits.any()
    np.testing.assert_equal(after.data[fits], centred[fits])


@pytest.mark.slow
def test_what_rounding_a_file_again_costs_is_judged_without_samples(tmp_path, monkeypatch):
    model = saved(files.uint8_network, tmp_path)
    assert build(model, "imxrt700", calibration=None).verdict == "unchecked"
    monkeypatch.setattr(
        layers, "compensated_weight", lambda weight, axis, least: compensated_weight(weight, axis, 40 * least)
    )
    built = build(model, "imxrt700", calibration=None)
    assert (built.verdict, "rounded again" in built.verdict_reason) == ("doubtful", True)
    verified = inlay.verify(built.output, input=tmp_path / "model.npz")
    assert "came quantized" in verified.verdict_reason
    assert "--precision" not in verified.verdict_reason


@pytest.mark.slow
def test_a_converters_leftovers_are_taken_out_of_a_quantized_file(tmp_path):
    """Float edges, arithmetic on shapes, a scalar and a long padded stride, each of which Vela leaves to the CPU."""

    def make(d):
        d.image = lambda: d.op(
            "MUL", d.conv(d.input(1, 24, 32, 3), size=5, stride=4), np.array(0.5, np.float32), kind="Mul"
        )
        return keras_flatten(d)

    file = load(saved(make, tmp_path))
    step = np.float32(0.02), np.int8(3)
    integers = {
        t: Tensor.encoded(f"{t.name}/int8", t.shape, step if t.data is None else (step[0], np.int8(0)), t.data)
        for t in file.tensors
        if t.dtype == "float32"
    }
    bias = file.operators[0].inputs[2]
    integers[bias] = Tensor.encoded("bias", bias.shape, (step[0] ** 2, np.int32(0)), bias.data)
    first, last = (replace(file.operators[0], code=code, options_name=None) for code in ("QUANTIZE", "DEQUANTIZE"))
    first.inputs, first.outputs = file.inputs, [integers[file.inputs[0]]]
    last.inputs, last.outputs = [integers[file.outputs[0]]], file.outputs
    file.operators = [first, *(each.substituted(integers) for each in file.operators), last]
    (model := tmp_path / "model.tflite").write_bytes(to_bytes(file))
    built = build(model, calibration=None)
    assert [each.code for each in load(tmp_path / "bundle/npu_model.tflite").operators] == ["ethos-u"]
    with inlay.Session(built.output) as session:
        np.testing.assert_equal(outputs(session, model), source_outputs(model))


@needs_tflm
@pytest.mark.slow
def test_a_file_that_would_crash_litert_runs_on_tflm(monkeypatch, tmp_path):
    file = load(model := quantized(files.svdf, tmp_path))
    times, state = file.operators[0].inputs[2:5:2]
    bias = file.operators[0].inputs[3]
    for tensor in (times, state):
        tensor.dtype, tensor.scale, tensor.zero_point = "int8", tensor.scale * 64, np.int8([0])
    times.data, bias.data, bias.scale = (times.data // 64).astype(np.int8), bias.data // 4096, bias.scale * 4096
    model.write_bytes(to_bytes(file))
    built = build(model)
    assert (built.verdict, "TensorFlow Lite Micro's" in inlay.verify(built.output).ran) == ("good", True)
    monkeypatch.setattr("inlay.backends.tflite_runtimes.choice.has_tflm", lambda: False)
    monkeypatch.setattr("inlay.backends.micro.toolchain.has_tflm", lambda: False)
    built = build(model)
    assert (built.verdict, built.estimate.arena_measured) == ("unchecked", False)
    assert any("were not tried on TensorFlow Lite Micro" in warning for warning in built.warnings)


def picking_from_bytes(folder):
    """As MoveNet is: bytes that are cast and quantized, a layer, and a decoding that the converter left in float."""
    d = FileSketch()
    photo = Tensor("photo", "uint8", (1, 6, 6, 3))
    d.file.inputs = [photo]
    d.samples = {"photo": d.rng.integers(0, 256, (8, *photo.shape), np.uint8)}

    def add(code, inputs, dtype, shape, encoding=None, kind=None, **options):
        name = f"{code.lower()}_{len(d.file.operators)}"
        result = Tensor(name, dtype, shape)
        if encoding:
            result = Tensor.encoded(name, shape, (np.float32(encoding[0]), np.int8(encoding[1])))
        d.file.operators.append(Operator(code, inputs, [result], kind and f"{kind}Options", options))
        d.file.outputs = [result]
        return result

    x = add("QUANTIZE", [add("CAST", [photo], "float32", photo.shape)], "int8", photo.shape, (1, -128))
    weights = Tensor.encoded("weights", (4, 1, 1, 3), (np.float32(0.01), np.int8(0)), d.weight(4, 1, 1, 3))
    bias = Tensor.encoded("bias", [4], (np.float32(0.01), np.int32(0)), d.weight(4))
    heat = add("CONV_2D", [x, weights, bias], "int8", (1, 6, 6, 4), (3, 0), "Conv2D", strideH=1, strideW=1)
    rows = add("RESHAPE", [heat, Tensor.constant("shape", np.array([36, 4], np.int32))], "int8", (36, 4), (3, 0))
    axis = Tensor.constant("axis", np.array(0, np.int32))
    places = add("ARG_MAX", [rows, axis], "int32", (4,), None, "ArgMax", outputType=2)
    add("SQRT", [add("CAST", [places], "float32", (4,))], "float32", (4,))
    return d.save(folder / "model.tflite")


@pytest.mark.compiler
def test_a_file_whose_decoding_is_in_float_is_kept_and_its_bytes_go_straight_to_the_npu(tmp_path):
    built = build(picking_from_bytes(tmp_path), "imx93")
    assert [node.op for node in built.placement.fallbacks] == ["ARG_MAX", "CAST", "SQRT"]
    assert inlay.verify(built.output).outputs[0].sqnr_db == EXACT_DB
