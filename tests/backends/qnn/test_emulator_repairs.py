"""What the emulator computes wrongly is found, and repaired or said."""

import pytest

import inlay
from inlay.backends.qnn.toolchain import QnnToolchain
from inlay.place import repair
from tests.support.networks import build, saved, worst_sqnr
from tests.support.vendors import needs_emulator

pytestmark = needs_emulator


def overhanging_pool(s, activation="Tanh"):
    y = s.op(activation, s.op("Conv", s.input([1, 3, 12, 12]), s.weight(4, 3, 1, 1)))
    options = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1}
    return s.op("Conv", s.op("AveragePool", y, **options), s.weight(4, 4, 1, 1))


def silu_on_a_small_map(s):
    y = s.op("Conv", s.input([1, 6, 10, 10]), s.weight(32, 6, 3, 3, spread=0.15), s.weight(32), pads=[1] * 4)
    return s.op("Conv", s.op("Mul", y, s.op("Sigmoid", y)), s.weight(8, 32, 1, 1))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("make", "op"), [(overhanging_pool, "AveragePool"), (silu_on_a_small_map, "Sigmoid")])
def test_an_equivalent_form_is_tried_first(make, op, tmp_path, without_rules):
    built = build(saved(make, tmp_path))
    (warning,) = built.warnings
    assert f"each {op} at that size is written with other operators" in warning
    assert (built.verdict, built.precision, built.placement.fallbacks) == ("good", "w8a16", ())
    assert worst_sqnr(built) > 35


@pytest.mark.slow
def test_then_another_precision(tmp_path, without_rules, monkeypatch):
    monkeypatch.setattr(repair, "equivalent_form", lambda _: None)
    built = build(saved(silu_on_a_small_map, tmp_path))
    assert "so it runs at fp16" in built.warnings[0]
    assert (built.verdict, built.placement.fallbacks) == ("good", ())


@pytest.mark.compiler
def test_then_the_cpu(tmp_path, without_rules, monkeypatch):
    monkeypatch.setattr(repair, "equivalent_form", lambda _: None)
    built = build(saved(overhanging_pool, tmp_path), target="8cx-gen-3")
    assert [(node.op, node.rule) for node in built.placement.fallbacks] == [("AveragePool", "emulator")]
    assert built.verdict == "good"


# A Relu becomes part of the Conv before it, so the tensor between the two is not there to be read.
@pytest.mark.slow
@pytest.mark.parametrize(("activation", "verdict"), [("Tanh", "wrong"), ("Relu", "doubtful")])
def test_a_fault_that_stays_is_the_verdict_and_is_traced(activation, verdict, tmp_path, without_rules, monkeypatch):
    monkeypatch.setattr(QnnToolchain, "miscomputed", lambda *_: None)
    built = build(saved(lambda s: overhanging_pool(s, activation), tmp_path))
    assert (built.verdict, built.sample.agrees) == (verdict, False)
    assert inlay.verify(built.output, on="cpu").verdict_reason.startswith("An earlier check stands")
    verified = inlay.verify(built.output, on="emulator")
    assert (verified.layers_ran_on, verified.layers[0].op) == ("emulator", "AveragePool")


@pytest.mark.slow
def test_a_made_up_sample_shows_a_fault_of_the_chip(tmp_path, without_rules):
    model = saved(lambda s: s.op("Pad", s.input([5, 7, 13]), [1, 0, 1, 1, 0, 1], mode="edge"), tmp_path)
    built = build(model, calibration=None, precision="fp16")
    assert "The emulator computes" in built.warnings[0]
    assert worst_sqnr(built, model.with_suffix(".npz")) > 50
