"""What makes 8 bits work: ranges by their error, equalized channels, and 16 bits for a few tensors."""

import numpy as np
import onnx_ir as ir
import pytest

from inlay.graph.ranges import Range
from inlay.quantize import equalization
from inlay.quantize.clipping import Tails, clippable_tensors
from inlay.tasklib.prediction.labels import Labels
from tests.support.networks import build, saved, worst_sqnr
from tests.support.vendors import needs_emulator, needs_micro

U55 = "ethos-u55-128"
TARGETS = [pytest.param(U55, marks=needs_micro), pytest.param("x-elite", marks=needs_emulator), "imxrt700"]
EVERYTHING = Range(-np.inf, np.inf)


def tails_of(values):
    tails = Tails()
    for sample in values.astype(np.float32).reshape(20, -1, 2048):
        tails.add(Tails(sample.min(axis=0), sample.max(axis=0), sample.size))
    return tails


def squared_error(values, low, high):
    step = (high - low) / 255
    return np.square(np.rint(values.clip(low, high) / step) * step - values).sum()


def test_the_range_has_about_the_least_error_of_any():
    values = np.random.default_rng(0).laplace(size=20 * 50 * 2048)
    low, high = tails_of(values).least_error_range(EVERYTHING)
    least = min(squared_error(values, -end, end) for end in np.linspace(6, 16, 21))
    assert squared_error(values, low, high) < 1.03 * least
    assert squared_error(values, values.min(), values.max()) > 1.5 * least


def test_values_with_no_tail_are_not_clipped_and_those_that_no_reader_needs_are():
    values = np.random.default_rng(0).uniform(-50, 50, 20 * 50 * 2048)
    assert tails_of(values).least_error_range(EVERYTHING) == pytest.approx((-50, 50), abs=0.01)
    assert tails_of(values).least_error_range(Range(-3, np.inf)) == pytest.approx((-3, 50), abs=0.01)


def test_what_comes_after_the_last_layer_or_before_an_average_is_never_clipped(tmp_path):
    def make(s):
        inner = s.op("Relu", s.op("Conv", s.input([1, 4, 8, 8]), s.weight(4, 4, 1, 1)))
        scores = s.op("Sigmoid", s.op("Conv", inner, s.weight(4, 4, 1, 1)))
        pooled = s.op("GlobalAveragePool", s.op("Relu", s.op("Conv", inner, s.weight(4, 4, 1, 1))))
        return scores, s.op("Conv", pooled, s.weight(4, 4, 1, 1))

    graph = ir.load(saved(make, tmp_path)).graph
    makers = [node.op_type for node in graph if node.outputs[0].name in clippable_tensors(graph)]
    assert makers == ["Conv", "Relu", "GlobalAveragePool"]


def quiet_channels(activation, *, is_read_twice=False):
    """One channel is loud only for its input, so the weights do not show it, and the output hardly reads it."""

    def make(s):
        loudness = np.float32([60] + [1] * 7).reshape(1, 8, 1, 1)
        x = s.input([1, 8, 12, 12], low=-1, high=1)
        kernel = np.eye(8, dtype=np.float32)[:, :, None, None] * 3
        x = s.op("Conv", x, kernel * loudness.reshape(8, 1, 1, 1) ** 0.5)
        y = s.op("Conv", x, kernel * loudness.reshape(8, 1, 1, 1) ** 0.5 / 3, s.weight(8))
        y = s.op("Mul", y, s.op("Sigmoid", y)) if activation == "SiLU" else s.op(activation, y)
        z = s.op("Conv", y, s.weight(8, 1, 3, 3) / loudness.reshape(8, 1, 1, 1), group=8, pads=[1] * 4)
        return (z, s.op("GlobalAveragePool", y)) if is_read_twice else z

    return make


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("activation", "is_read_twice"), [("HardSwish", True), ("SiLU", False), ("Relu", False)])
def test_channels_are_equalized_by_what_calibration_measured(activation, is_read_twice, target, tmp_path, monkeypatch):
    model = saved(quiet_channels(activation, is_read_twice=is_read_twice), tmp_path)
    monkeypatch.setattr("inlay.rewrite.fuse.equalize._TOLERATED_RATIO", np.inf)
    built = build(model, precision="w8a8", target=target)
    assert (built.verdict, built.placement.fallbacks) == ("good", ())
    monkeypatch.setattr(equalization, "_LEAST_GAIN", np.inf)
    plain = build(model, precision="w8a8", target=target, output=tmp_path / "plain")
    assert worst_sqnr(built, on="cpu") > worst_sqnr(plain, on="cpu") + 8


def one_fragile_tensor(s):
    """A large offset comes and goes between two of the layers."""
    y = s.input([1, 32, 32, 32], low=-1, high=1)
    for index in range(8):
        y = s.op("Conv", y, s.weight(32, 32, 3, 3, spread=0.06), pads=[1] * 4)
        if index == 5:
            offset = np.where(np.arange(32) == 0, np.float32(200), np.float32(0)).reshape(-1, 1, 1)
            y = s.op("Sub", s.op("Abs", s.op("Add", s.op("Tanh", y), offset + 1)), offset + 1)
    return y


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", TARGETS[:2])
def test_auto_gives_16_bits_to_the_few_nodes_that_need_them_and_shows_its_choice(target, tmp_path):
    built = build(saved(one_fragile_tensor, tmp_path, samples=4), precision="auto", min_sqnr=25, target=target)
    narrow, mixture, wide, *_ = built.candidates
    assert [each.precision for each in (narrow, mixture, wide)] == ["w8a8", "w8a8+w8a16", "w8a16"]
    assert [(each.enough, each.chosen) for each in (narrow, mixture, wide)] == [(0, 0), (1, 1), (1, 0)]
    assert narrow.cycles < mixture.cycles < wide.cycles
    assert narrow.loss > mixture.loss > wide.loss
    assert (built.verdict, built.placement.fallbacks) == ("good", ())
    assert worst_sqnr(built, on="cpu") == pytest.approx(mixture.value, abs=0.1)


@pytest.mark.compiler
def test_a_mixture_is_found_beside_tensors_whose_size_depends_on_the_data(tmp_path):
    def with_a_selection(s):
        y = one_fragile_tensor(s)
        flat = s.op("Reshape", y, np.array([-1]))
        positive = s.op("Compress", flat, s.op("Greater", flat, np.float32(0)))
        return s.op("Add", y, s.op("ReduceMean", s.op("Sqrt", positive)))

    built = build(saved(with_a_selection, tmp_path, samples=4), precision="auto", min_sqnr=25, target="qcs6490")
    assert [each.precision for each in built.candidates if each.chosen] == ["w8a8+w8a16"]
    assert built.verdict == "good"


def test_labels_that_agree_are_luck_if_their_errors_would_change_closer_ones():
    head = Labels(output="y", labels=("a", "b"), activation="softmax")

    def readings(leads):
        return [head.read({}, {"y": np.array([[lead, 0]])}) for lead in leads]

    leads = np.array([0.3] * 5 + [6] * 5)
    assert head.is_luck(readings(leads + 0.5), readings(leads))
    assert not head.is_luck(readings(leads + 0.2), readings(leads))
    assert not head.is_luck(readings(leads + 1.5), readings(leads + 1))
