"""A model that came quantized is held to its source only as closely as its own rounding allows."""

import numpy as np
import pytest

import inlay
from inlay.tflite.flatbuffer import load, to_bytes
from tests.support.networks import build, saved
from tests.support.vendors import needs_emulator, needs_micro

pytestmark = [needs_micro, needs_emulator, pytest.mark.slow]


def noisy(s):
    """Each layer's offset takes up most of its steps, so that rounding is much of what the last one gives."""
    y = s.input([1, 4, 12, 12])
    for _ in range(6):
        weight = np.linalg.qr(s.weight(4, 4))[0].reshape(4, 4, 1, 1)
        offset = 30 * np.array([1, -1, 1, -1], np.float32)
        y = s.op("Tanh", s.op("Sub", s.op("Abs", s.op("Conv", y, 1.6 * weight, offset)), 30.0))
    return y


@pytest.fixture
def quantized(tmp_path):
    source = saved(noisy, tmp_path, "float", samples=16)
    build(source, target="imxrt700", precision="w8a8")
    np.savez(tmp_path / "model.npz", x0=np.moveaxis(np.load(source.with_suffix(".npz"))["x0"], 2, -1))
    return (tmp_path / "bundle/portable/float.tflite").rename(tmp_path / "model.tflite")


def test_the_source_s_own_noise_is_no_fault_and_another_model_is(quantized, tmp_path):
    built = build(quantized, precision="auto", output=tmp_path / "npu")
    verified = inlay.verify(built.output, on="emulator")
    (score,) = verified.outputs
    assert score.sqnr_db < 20
    assert score.own_noise_db < score.sqnr_db + 4
    assert (built.verdict, built.warnings, verified.verdict) == ("good", (), "good")
    assert "as close to its quantized source as that is to itself" in verified.verdict_reason

    other = load(quantized)
    last_layer = [operator for operator in other.operators if operator.code == "CONV_2D"][-1]
    last_layer.inputs[1].data = last_layer.inputs[1].data[::-1].copy()
    (tmp_path / "other.tflite").write_bytes(to_bytes(other))
    assert inlay.verify(built.output, reference=tmp_path / "other.tflite", on="cpu").verdict == "wrong"
