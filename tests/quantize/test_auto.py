"""The choice of a precision."""

import re

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.backends.qnn import evaluator
from inlay.backends.qnn.evaluator import HtpEvaluator
from tests.support.commands import cli_json
from tests.support.networks import build, perceptron, saved, with_dynamic_axes, worst_sqnr


def convolutions(s, *, sensitive=False):
    """Large enough for fewer bits to be faster. A large offset that comes and goes leaves 8 bits none for a signal."""
    y = s.input([1, 64, 28, 28], low=-1, high=1)
    if sensitive:
        offset = np.where(np.arange(64) == 0, np.float32(150), np.float32(0)).reshape(-1, 1, 1)
        y = s.op("Sub", s.op("Add", s.op("Tanh", y), offset), offset)
    for _ in range(4):
        y = s.op("Relu", s.op("Conv", y, s.weight(64, 64, 3, 3, spread=0.06), pads=[1] * 4))
    return y


def cycles(built):
    return cli_json("bench", built.output)["estimate"]["cycles"]


@pytest.mark.slow
def test_auto_takes_the_fastest_precision_that_meets_the_goal(tmp_path):
    model = saved(convolutions, tmp_path, samples=4)
    chosen = [build(model, precision="auto", min_sqnr=goal, output=tmp_path / str(goal)) for goal in (20, 55)]
    assert [each.precision for each in chosen] == ["w8a8", "fp16"]
    assert cycles(chosen[0]) < cycles(chosen[1])
    assert worst_sqnr(chosen[1], on="cpu") > 55


@pytest.mark.slow
def test_auto_raises_only_the_sensitive_nodes(tmp_path):
    model = saved(lambda s: convolutions(s, sensitive=True), tmp_path, samples=4)
    narrow = build(model, precision="w8a8")
    assert narrow.verdict in ("doubtful", "wrong")
    assert inlay.verify(narrow.output).layers[0].name == "Add1"
    mixed = build(model, precision="auto", min_sqnr=25, output=tmp_path / "mixed")
    assert 2 <= mixed.operators["w8a16"] < mixed.operators["w8a8"]
    assert worst_sqnr(mixed, on="cpu") >= 25
    assert worst_sqnr(mixed) >= 24
    assert cycles(mixed) < cycles(build(model))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("estimates", "expected"), [([3, 2, 4], "w8a16"), ([3, 2, 1], "fp16"), (None, "w8a8")])
def test_the_estimate_decides_among_those_that_are_accurate_enough(estimates, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(HtpEvaluator, "cycles", lambda *_: estimates)
    assert build(saved(perceptron, tmp_path), precision="auto", min_sqnr=20).precision == expected


@pytest.mark.slow
def test_a_small_gain_at_one_shape_does_not_outweigh_a_loss_at_another(tmp_path, monkeypatch):
    by_rows = {"w8a8": {4: 9, 8: 50}, "w8a16": {4: 10, 8: 20}, "fp16": {4: 30, 8: 19}}

    def estimate(file, *_):
        graph = ir.load(file).graph
        widths = {node.inputs[2].dtype.bitwidth for node in graph if node.op_type == "QuantizeLinear"}
        return by_rows[f"w8a{max(widths)}" if widths else "fp16"][graph.inputs[0].shape[0]]

    monkeypatch.setattr(evaluator, "_cycles", estimate)
    model = with_dynamic_axes(saved(perceptron, tmp_path), "rows", 64)
    assert build(model, precision="auto", min_sqnr=20, shape=["rows=4"]).precision == "w8a8"
    assert build(model, precision="auto", min_sqnr=20, shape=["rows=4", "rows=8"]).precision == "w8a16"


@pytest.mark.slow
@pytest.mark.parametrize(("target", "best"), [("x-elite", "fp16"), ("8cx-gen-3", "w8a16")])
def test_auto_says_when_the_goal_is_out_of_reach(target, best, tmp_path):
    built = build(saved(perceptron, tmp_path), precision="auto", min_sqnr=120, target=target)
    assert built.precision == best
    assert re.search(rf"short of the 120 dB.* dB at w8a8.* dB at {best}\.", built.warnings[0])
