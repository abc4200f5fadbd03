"""Patterns of published models that the HTP, or one of its generations, takes only in another form."""

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from tests.support.differential import ask_the_rules, ask_the_vendor
from tests.support.instances import Sketch
from tests.support.networks import build, saved, worst_sqnr
from tests.support.vendors import needs_emulator

pytestmark = [needs_emulator, pytest.mark.compiler]


def padded_shortcut(s, channels=16):
    pooled = s.op("MaxPool", s.input([1, channels, 24, 24]), kernel_shape=[2, 2], strides=[2, 2])
    return s.op("Pad", pooled, [0, 0, 0, 0, 0, 16, 0, 0])


def test_the_v68_pads_channels_wrongly_within_a_tile(tmp_path):
    chip = inlay.Target.load("qcs6490")
    cases = []
    for channels in (16, 32):
        s = Sketch(0)
        cases.append((s.model(padded_shortcut(s, channels)), s.samples, "w8a16"))
    assert [finding.verdict for finding in ask_the_vendor(cases, chip, tmp_path)] == ["wrong", "right"]
    assert ask_the_rules(cases[0][0], "w8a16", chip).verdict == "wrong"

    built = build(saved(padded_shortcut, tmp_path), target=chip)
    assert (built.placement.fallbacks, built.warnings) == ((), ())
    assert worst_sqnr(built) > 50


@pytest.mark.slow
def test_a_quiet_channel_of_a_grouped_transposed_convolution_keeps_its_weights(tmp_path):
    def make(s):
        gains = np.array([1, 1, 1, 0.004], np.float32).reshape(4, 1, 1, 1)
        y = s.op("ConvTranspose", s.input([1, 4, 6, 6]), s.weight(4, 1, 3, 3) * gains, group=4)
        return s.op("Slice", y, [3], [4], [1])

    assert worst_sqnr(build(saved(make, tmp_path), target="qcs6490"), on="cpu") > 25


@pytest.mark.slow
def test_a_decoding_that_needs_the_cpu_runs_there_whole(tmp_path):
    def make(s):
        heat = s.op("Reshape", s.op("Conv", s.input([1, 3, 8, 8]), s.weight(4, 3, 1, 1)), [4, 64])
        for _ in range(2):
            column = s.op("Mod", s.op("ArgMax", heat, axis=1), 8)
            heat = s.op("Mul", heat, s.op("Cast", column, to=ir.DataType.FLOAT))
        return heat

    after = inlay.check(saved(make, tmp_path), target="qcs6490").after_build
    assert (after.partitions, {node.rule for node in after.fallbacks}) == (1, {"needs_fp16", "decoding"})


def assigned_cache(s):
    cache = s.input([3, 6, 16])
    return s.op("ScatterND", cache, [[1]], s.op("MatMul", s.input([1, 6, 16]), s.weight(16, 16)))


def folded(s):
    blocks = s.op("Conv", s.input([1, 12, 16]), s.weight(36, 12, 1))
    return s.op("Col2Im", blocks, [8, 8], [3, 3], pads=[1] * 4, strides=[2, 2])


def turned(s):
    x = s.op("MatMul", s.input([1, 6, 32]), s.weight(32, 32))
    angles = s.weight(6, 8, spread=2)
    return s.op("RotaryEmbedding", x, [0], np.cos(angles), np.sin(angles), interleaved=1, domain="com.microsoft")


def shuffled(s):
    x = s.op("Conv", s.input([1, 3, 8, 8]), s.weight(27, 3, 3, 3), s.weight(27), pads=[1] * 4)
    return s.op("DepthToSpace", x, blocksize=3, mode="CRD")


def unshuffled(s):
    return s.op("Conv", s.op("SpaceToDepth", s.input([1, 3, 8, 8]), blocksize=2), s.weight(4, 12, 1, 1))


def short_clip(s):
    x = s.op("Relu", s.op("Conv", s.input([1, 2, 4, 8, 8]), s.weight(4, 2, 3, 3, 3), pads=[1] * 6))
    return s.op("Add", x, s.op("Conv", x, s.weight(4, 4, 3, 1, 1), pads=[1, 0, 0] * 2))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["qcs6490", "x-elite", "ethos-u55-128", "ethos-u85-256", "imxrt700"])
@pytest.mark.parametrize("make", [assigned_cache, folded, turned, shuffled, unshuffled, short_clip])
def test_each_kind_runs_wholly_on_every_npu(make, target, tmp_path):
    is_micro = target.startswith(("ethos", "imx"))
    if is_micro:
        pytest.importorskip("ai_edge_litert")
    built = build(saved(make, tmp_path), target=target, precision="auto")
    assert (built.verdict, built.placement.partitions, built.placement.fallbacks) == ("good", 1, ())
    assert worst_sqnr(built, on="cpu" if is_micro else "emulator") > 25
