"""A range that is too narrow is widened where that can be foreseen, and is named where it cannot."""

import warnings

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.graph.cpu import CpuModel
from inlay.tasklib.networks.inputs import RangeWarning
from tests.support.commands import cli_json
from tests.support.networks import BEST_PLACE, build, perceptron, saved
from tests.support.vendors import needs_micro

CHIPS = [
    ("x-elite", "w8a16"),
    ("x-elite", "w8a8"),
    pytest.param("ethos-u55-128", "w8a8", marks=needs_micro),
]
CELLS = 16


def logits(s, x):
    """Far below 0 for the samples, whose signs are random, and well above it for an input of ones."""
    weights = np.repeat(np.linspace(0.1, 0.2, CELLS, dtype=np.float32)[None], 64, axis=0)
    return s.op("Add", s.op("MatMul", x, weights), np.full(CELLS, -8, np.float32))


def scores_alone(s):
    return s.op("Sigmoid", logits(s, s.input([1, 64], low=-1, high=1)))


def scores_of_two_levels(s):
    x = s.input([1, 64], low=-1, high=1)
    return s.op("Concat", *(s.op("Sigmoid", s.op("Mul", logits(s, x), factor)) for factor in (1.0, 0.9)), axis=1)


def logits_joined_to_boxes(s):
    x = s.input([1, 64], low=-1, high=1)
    boxes = s.op("MatMul", x, s.weight(64, CELLS, spread=0.1))
    joined = s.op("Reshape", s.op("Concat", boxes, logits(s, x), axis=1), [1, 2, CELLS])
    return [s.op("Sigmoid", s.op("Slice", joined, [1], [2], [1])), s.op("Slice", joined, [0], [1], [1])]


def logits_for_the_application(s):
    return logits(s, s.input([1, 64], low=-1, high=1))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.filterwarnings("ignore:The verdict")  # At 8 bits, the tiny scores of the samples all round to 0.
@pytest.mark.parametrize(("target", "precision"), CHIPS)
@pytest.mark.parametrize(
    "make", [scores_alone, scores_of_two_levels, logits_joined_to_boxes, logits_for_the_application]
)
def test_a_detector_that_was_calibrated_on_nothing_still_gives_high_scores(make, target, precision, tmp_path):
    model = saved(make, tmp_path)
    original = CpuModel(ir.load(model))
    calibrated = [next(iter(original.run({"x0": x}).values())) for x in np.load(model.with_suffix(".npz"))["x0"]]
    sample = {"x0": np.full((1, 64), 0.95, np.float32)}
    with inlay.Session(build(model, target=target, precision=precision).output) as session:
        ours = next(iter(session.run(sample).values()))
    expected = next(iter(original.run(sample).values()))
    if make is logits_for_the_application:
        calibrated, ours, expected = (1 / (1 + np.exp(-np.asarray(each))) for each in (calibrated, ours, expected))
    assert np.max(calibrated) < 0.05 < 0.9 < expected.max()
    assert np.abs(ours - expected).max() < 0.05


@pytest.mark.slow
def test_a_gate_keeps_its_own_range(tmp_path):
    def make(s):
        gate = s.op("Sigmoid", s.op("MatMul", s.input([4, 64]), s.weight(64, 64, spread=0.02)))
        return s.op("MatMul", gate, s.weight(64, 8))

    model = saved(make, tmp_path)
    graph = ir.load(build(model, precision="w8a8").output + "/portable/npu_model.onnx").graph
    restoring = next(node for node in graph if node.op_type == "Sigmoid").inputs[0].producer()
    assert 255 * restoring.inputs[1].const_value.numpy() < 4


@pytest.mark.compiler
def test_verify_tells_clipping_from_too_few_bits(tmp_path):
    def summed(s):
        return s.op("MatMul", s.input([1, 64], low=-1, high=1), np.ones((64, 8), np.float32))

    model = saved(summed, tmp_path)
    # Each value is in its range, and their sum is far beyond any that calibration saw.
    np.savez(tmp_path / "aligned.npz", x0=np.abs(np.load(model.with_suffix(".npz"))["x0"]))
    clipped = inlay.verify(build(model).output, input=tmp_path / "aligned.npz")
    assert (clipped.verdict, clipped.layers[0].cause) == ("wrong", "clipping")
    assert "more bits would not help. Build again with such samples" in clipped.verdict_reason

    model = saved(lambda s: s.op("Sin", s.op("Mul", s.input([64], low=0, high=1), 300.0)), tmp_path)
    coarse = inlay.verify(build(model, precision="w8a8").output)
    assert {layer.cause for layer in coarse.layers} == {"rounding"}
    assert "Try a higher --precision" in coarse.verdict_reason


@pytest.mark.slow
@needs_micro
def test_verify_names_clipping_on_a_microcontroller(tmp_path):
    model = saved(lambda s: s.op("MatMul", s.input([1, 64], low=-1, high=1), np.ones((64, 8), np.float32)), tmp_path)
    np.savez(tmp_path / "aligned.npz", x0=np.abs(np.load(model.with_suffix(".npz"))["x0"]))
    verified = inlay.verify(build(model, target="imx93", precision="w8a8").output, input=tmp_path / "aligned.npz")
    assert verified.layers[0].cause == "clipping"


def caught_in_runs(bundle, samples):
    with inlay.Session(bundle) as session, warnings.catch_warnings(record=True, action="always") as caught:
        for x in samples:
            session.run({"x0": x})
        assert {each.category for each in caught} <= {RangeWarning}
        return [str(each.message) for each in caught], session.clipping


@pytest.mark.slow
@pytest.mark.parametrize(("target", "precision"), CHIPS)
def test_an_input_that_is_clipped_is_named_and_one_that_has_room_is_not(target, precision, tmp_path):
    model = saved(lambda s: s.op("MatMul", s.input([1, 64], low=0, high=1), s.weight(64, 8)), tmp_path)
    samples = np.load(model.with_suffix(".npz"))["x0"]
    bundle = build(model, target=target, precision=precision).output
    assert caught_in_runs(bundle, 1.01 * samples) == ([], [])
    caught, summary = caught_in_runs(bundle, np.tile(1.45 * samples, (2, 1, 1)))
    if precision == "w8a16":
        assert (caught, summary) == ([], [])
    else:
        assert [sentence.split(". ")[1][:10] for sentence in caught] == ["One sample", "10 samples"]
        assert "16 samples were beyond" in summary[0]


@pytest.mark.slow
def test_an_input_that_the_model_itself_clamps_is_not_clipped(tmp_path):
    model = saved(lambda s: s.op("Clip", s.input([64], low=-1, high=1), -0.5, 0.5), tmp_path)
    samples = np.load(model.with_suffix(".npz"))["x0"]
    assert caught_in_runs(build(model, precision="w8a8").output, 1.45 * samples) == ([], [])


@pytest.mark.slow
@needs_micro
@pytest.mark.parametrize("target", ["imx93", "x-elite"])
def test_a_quantized_file_with_no_samples_names_an_input_beyond_its_own_range(target, tmp_path):
    model = saved(perceptron, tmp_path)
    quantized = build(model, target="imx93", precision="w8a8").output + "/portable/model.tflite"
    bundle = inlay.build(quantized, target=target, output=tmp_path / "again").output
    assert Bundle.open(bundle).manifest.calibration.samples == 0
    np.savez(tmp_path / "loud.npz", x0=100 * np.load(model.with_suffix(".npz"))["x0"])
    (warning,) = cli_json("run", bundle, "--input", tmp_path / "loud.npz", "-o", tmp_path / "out.npz")["warnings"]
    assert "the quantized model holds it from" in warning


def log_of_a_power(s):
    x = s.input([1, 1, 256], low=-1, high=1)
    s.samples[x.name] = s.samples[x.name] * np.logspace(0, -4, 8, dtype=np.float32).reshape(-1, 1, 1, 1)
    real, imaginary = (s.op("Conv", x, s.weight(8, 1, 32, spread=0.1), strides=[16]) for _ in range(2))
    power = s.op("Add", s.op("Mul", real, real), s.op("Mul", imaginary, imaginary))
    return s.op("Conv", s.op("Log", s.op("Add", power, 1e-10)), s.weight(4, 8, 1, spread=0.1))


@pytest.mark.slow
def test_a_floor_that_fp16_cannot_hold_is_seen_without_samples(tmp_path):
    model = saved(log_of_a_power, tmp_path)
    built = build(model, calibration=None, precision="auto")
    assert {node.op for node in built.placement.fallbacks} == {"Conv", "Mul", "Add", "Log"}
    assert "the floor is 1e-10" in built.placement.fallbacks[0].reason
    forecast = inlay.check(model, target="x-elite", precision="fp16").after_build
    assert forecast.fallbacks == built.placement.fallbacks
    assert inlay.verify(built.output, input=model.with_suffix(".npz"), on=BEST_PLACE).outputs[0].sqnr_db > 30


def scaled_like_int16(s):
    x = s.op("Mul", s.input([4, 64], low=0, high=1), 32768.0)
    return s.op("MatMul", s.op("Log", s.op("ReduceSum", s.op("Mul", x, x), [1])), s.weight(1, 8))


def tiny_between_two_layers(s):
    tiny = s.op("Tanh", s.op("MatMul", s.input([4, 64], low=0, high=1), s.weight(64, 8, spread=1e-9)))
    return s.op("MatMul", s.op("Abs", s.op("MatMul", tiny, s.weight(8, 8, spread=1e8))), s.weight(8, 8))


@pytest.mark.slow
@pytest.mark.parametrize("make", [scaled_like_int16, tiny_between_two_layers])
def test_a_range_that_fp16_cannot_hold_is_seen_without_samples(make, tmp_path):
    model = saved(make, tmp_path)
    built = build(model, calibration=None, precision="auto")
    assert {node.rule for node in built.placement.fallbacks} == {"beyond_fp16"}
    assert built.placement.npu_nodes
    assert inlay.verify(built.output, input=model.with_suffix(".npz"), on=BEST_PLACE).outputs[0].sqnr_db > 40
