"""The rounding of a network's 8-bit weights by what their layers read, and its place in the build cache."""

from pathlib import Path

import numpy as np
import pytest

from inlay import cache
from inlay.backends.qnn import policy
from inlay.files import sha256
from inlay.quantize.gptq import Gptq
from tests.support.networks import build, saved, worst_sqnr


def smooth(s, shape):
    """An input whose neighbours and channels go together, as real features do."""
    x = s.input(shape)
    s.samples[x.name] = 0.05 * s.samples[x.name] + s.weight(s.count, *[1] * len(shape), mean=1, spread=0.1)
    return x


LAYERS = {
    "product": lambda s: s.op("MatMul", smooth(s, [16, 900]), s.weight(900, 24)),
    "gemm": lambda s: s.op("Gemm", smooth(s, [16, 48]), s.weight(24, 48), s.weight(24), transB=1),
    "conv": lambda s: s.op(
        "Conv", smooth(s, [2, 8, 11, 9]), s.weight(16, 8, 3, 2), strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 2]
    ),
    "depthwise": lambda s: s.op("Conv", smooth(s, [1, 32, 80]), s.weight(32, 1, 9), s.weight(32), group=32),
}


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", LAYERS)
def test_rounding_by_the_samples_gains_on_other_samples(name, tmp_path, monkeypatch):
    model = saved(LAYERS[name], tmp_path, samples=32)
    seen, unseen = np.split(np.load(model.with_suffix(".npz"))["x0"], 2)
    np.savez(model.with_suffix(".npz"), x0=seen)
    np.savez(tmp_path / "unseen.npz", x0=unseen)
    compensated = worst_sqnr(build(model), tmp_path / "unseen.npz", on="cpu")
    monkeypatch.setattr(policy, "compensate", lambda _: None)
    assert compensated > worst_sqnr(build(model), tmp_path / "unseen.npz", on="cpu") + 5


def gated(s):
    """Two matrices read one input, and a third reads their product."""
    x = smooth(s, [16, 64])
    gate = s.op("Tanh", s.op("MatMul", x, s.weight(64, 48, spread=0.1)))
    return s.op("MatMul", s.op("Mul", gate, s.op("MatMul", x, s.weight(64, 48))), s.weight(48, 24))


@pytest.fixture
def rounded(monkeypatch, empty_cache):
    """The shapes of the matrices that GPTQ is given."""
    shapes = []
    original = Gptq.round

    def recorded(gptq, matrix, *arguments):
        shapes.append(matrix.shape)
        return original(gptq, matrix, *arguments)

    monkeypatch.setattr(Gptq, "round", recorded)
    return shapes


def weights_of(built):
    return sha256(Path(built.output, "portable/weights.data"))


@pytest.mark.slow
def test_a_changed_recipe_rounds_only_what_is_new_and_gives_the_weights_of_a_first_build(rounded, tmp_path):
    model = saved(gated, tmp_path)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[[nodes]]\nmatch = "MatMul0"\nprecision = "fp16"')
    build(model, recipe=recipe)
    assert rounded == [(48, 64), (24, 48)]

    rounded.clear()
    with_reuse = weights_of(build(model))
    assert rounded == [(48, 64)]

    cache.describe(clear=True)
    assert weights_of(build(model)) == with_reuse
    assert len(rounded) == 4


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["samples", "weights"])
def test_other_samples_or_weights_are_rounded_anew(changed, rounded, tmp_path):
    model = saved(gated, tmp_path)
    build(model)
    samples = np.load(model.with_suffix(".npz"))["x0"]
    if changed == "samples":
        samples[-1, 0, 0] += 0.01
    else:
        saved(gated, tmp_path, seed=1)
    np.savez(model.with_suffix(".npz"), x0=samples)
    rounded.clear()
    build(model)
    assert len(rounded) == 3
