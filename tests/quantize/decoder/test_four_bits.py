"""Rounding to 4 bits, the gradients that weigh each matrix, the budget, and the bundles that come of them."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inlay
from inlay.load.models.llm import open_llm
from inlay.models.folding import FoldedWeights
from inlay.models.gradients import LayerPass
from inlay.models.reference import FloatModel
from inlay.models.rotation import Rotation
from inlay.quantize.decoder.budget import Candidate, widened
from inlay.quantize.decoder.layerwise import side_inputs
from inlay.quantize.gptq import Gptq, round_blocks, round_rows
from tests.support import tiny
from tests.support.families import COMPILED, HYBRIDS
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.logits import bundle_logits, transformers_logits, worst_sqnr
from tests.support.vendors import needs_emulator

TOKENS = random_tokens(CONTEXT)
seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)


def bits_spent(candidates, wide):
    bits = sum(each.bits(8 if name in wide else 4) for name, each in candidates.items())
    return bits / sum(each.outputs * each.inputs for each in candidates.values())


def correlated(count, seed):
    mixing = np.random.default_rng(0).normal(size=(128, 128)) * np.geomspace(1, 0.02, 128)[:, None]
    return (np.random.default_rng(seed).normal(size=(count, 128)) @ mixing).astype(np.float32)


def by_rows(matrix, gptq):
    codes, scales = round_rows(matrix, gptq)
    return codes, codes * scales[:, None]


def by_blocks(matrix, gptq):
    codes, scales = round_blocks(matrix, gptq, 32)
    np.testing.assert_array_equal(scales.astype(np.float16), scales)
    return codes, codes * np.repeat(scales, 32, axis=1)


@pytest.mark.parametrize("rounding", [by_rows, by_blocks])
def test_compensation_halves_the_error_on_inputs_that_it_never_saw(rounding):
    matrix, unseen = np.random.default_rng(1).normal(size=(70, 128)).astype(np.float32), correlated(500, 3)
    matrix[0] = 0
    errors = []
    for inputs in (correlated(2000, 2), np.eye(128, dtype=np.float32)):
        codes, real = rounding(matrix, Gptq.of_tokens([inputs]))
        assert (codes.min(), codes.max(), real[0].any()) == (-8, 7, False)
        errors.append(np.square(unseen @ (real - matrix).T).mean())
    assert errors[0] < 0.5 * errors[1]


def test_the_range_is_clipped_where_that_pays():
    matrix = np.random.default_rng(1).normal(size=(40, 2048)).astype(np.float32)
    _, real = by_rows(matrix, Gptq.of_tokens([np.eye(2048, dtype=np.float32)]))
    assert np.square(real - matrix).mean() < 0.013  # No even grid of 16 steps gets below 0.0115; unclipped gives 0.02.


def test_one_huge_token_or_silent_inputs_do_no_harm():
    matrix, inputs = np.random.default_rng(1).normal(size=(70, 128)).astype(np.float32), correlated(2000, 2)
    loud = inputs.copy()
    loud[5] *= 1e4

    def error(seen):
        return np.square(inputs @ (by_rows(matrix, Gptq.of_tokens([seen]))[1] - matrix).T).mean()

    assert error(loud) < 1.1 * error(inputs)
    assert error(np.zeros_like(inputs)) < 1.1 * error(np.eye(128, dtype=np.float32))


@seeded
@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0, 1)), min_size=1, max_size=9), st.floats(4.1, 8))
def test_a_budget_is_kept_and_used(matrices, budget):
    candidates = {str(index): Candidate(outputs, 512, loss) for index, (outputs, loss) in enumerate(matrices)}
    wide = widened(candidates, budget)
    assert bits_spent(candidates, wide) <= budget + 1e-9
    assert all(bits_spent(candidates, wide | {name}) > budget for name in set(candidates) - wide)


def test_a_budget_goes_to_the_most_loss_for_each_bit():
    candidates = {"large": Candidate(8, 512, 3.0), "small": Candidate(1, 512, 1.0), "idle": Candidate(7, 512, 0.0)}
    assert widened(candidates, 4.4) == {"small"}
    assert widened(candidates, 6.35) == {"small", "large"}
    assert widened(candidates, 6.1) == {"large"}


@pytest.mark.slow_after(2)
# The hybrids have a test of their own, through all of their layers.
@pytest.mark.parametrize("name", [name for name in COMPILED if name not in HYBRIDS])
def test_gradients_equal_the_float_models_slope(name, tmp_path):
    weights = open_llm(tiny.write_model(tmp_path, COMPILED[name])).weights()
    config, random, reference = weights.config, np.random.default_rng(0), FloatModel(weights)

    def drawn(*shape, axis):
        """With LayerNorms, the folded model has a stream whose mean is zero."""
        values = random.normal(size=shape)
        return values - config.family.has_layer_norms * values.mean(axis=axis, keepdims=True)

    stream, direction = drawn(2, 16, config.hidden_size, axis=2)
    folded = FoldedWeights(weights).layer(0)
    spec = config.specs[0]
    spec.mixer.fold_query_scale(folded, spec)
    side = side_inputs(config, [rope.tables(16) for rope, _ in config.ropes], 0, 16)
    done = LayerPass(folded, spec, stream, side)
    at_input, at_outputs = done.backward(direction)

    def loss(state, change):
        layer = weights.layer(0)
        layer.matrices = {key: matrix + change.get(key, 0.0) for key, matrix in layer.matrices.items()}
        return (reference._layer(layer, 0, state) * direction).sum()

    nudge = drawn(*stream.shape, axis=1) * 1e-6
    assert loss(stream + nudge, {}) - loss(stream, {}) == pytest.approx((at_input * nudge).sum(), rel=1e-3)
    gains = {"q": 1 if "q" in folded.norms else spec.query_scale, "o": config.residual_scale}
    gains["down"] = config.residual_scale
    shifts = {key: weights.layer(0).biases.get(block.name, 0) for block in spec.blocks for key in block.readers}
    for key, matrix in folded.matrices.items():
        nudge = drawn(*matrix.shape, axis=0) * 1e-7
        expected = gains.get(key, 1) * (at_outputs[key] * ((done.inputs[key] + shifts.get(key, 0)) @ nudge.T)).sum()
        assert loss(stream, {key: nudge}) - loss(stream, {}) == pytest.approx(expected, rel=2e-3)

    rotation = Rotation(config.hidden_size)
    for block in spec.blocks:
        block.rotate(folded, rotation)
    rotated, _ = LayerPass(folded, spec, rotation(stream), side).backward(rotation(direction))
    np.testing.assert_allclose(rotated, rotation(at_input), atol=1e-3)


def uneven(made):
    """Only the first 1,024 tokens are ever likely, and the second layer's MLP hardly matters."""
    made["lm_head.weight"][1024:] *= 0.02
    made["model.layers.1.mlp.down_proj.weight"] *= 0.01


@pytest.fixture(scope="module")
def four_bits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_bits")
    model = tiny.write_model(folder / "model", tiny.config("qwen2", vocab_size=4099), change=uneven)
    (folder / "text.txt").write_text("".join(map(chr, np.random.default_rng(0).integers(33, 127, 1500))))
    options = {"precision": "w4a16", "calibration": folder / "text.txt"}
    return model, build(model, folder / "bundle", bits_per_weight=5.75, **options), options


def widths(result):
    held = ir.load(f"{result.output}/portable/part0_decode.onnx").graph.initializers
    return {name: value.const_value for name, value in held.items() if ".weight" in name and "/" not in name}


@pytest.mark.compiler
def test_the_bits_go_where_they_matter(four_bits):
    _, result, _ = four_bits
    matrices = widths(result)
    narrow = {name for name, tensor in matrices.items() if tensor.dtype == ir.DataType.INT4}
    assert {"layer1.gate.weight", "layer1.up.weight", "layer1.down.weight", "head.weight#1"} <= narrow
    assert not {"head.weight#0", "layer0.v.weight"} & narrow
    stored = sum(8 * tensor.nbytes + 32 * tensor.shape[1] for tensor in matrices.values())
    stored += 96 * (8 * 96 + 32)  # the head's basis
    assert result.bits_per_weight == pytest.approx(stored / sum(each.size for each in matrices.values()), abs=1e-3)
    assert 5.55 < result.bits_per_weight <= 5.75
    assert result.placement.cpu_nodes == 0
    assert "saw only 1,500 tokens" in result.warnings[0]


@pytest.mark.slow
def test_another_budget_reuses_the_rounding_and_more_bits_are_better(four_bits, tmp_path):
    model, result, options = four_bits
    least = build(model, tmp_path / "least", bits_per_weight=4, **options)
    assert least.reused_steps == 5
    assert {tensor.dtype for tensor in widths(least).values()} == {ir.DataType.INT4}
    expected = transformers_logits(model, TOKENS)
    worse, better = (worst_sqnr(bundle_logits(each.output, TOKENS), expected) for each in (least, result))
    assert 5 < worse < better - 3


@pytest.mark.compiler
@needs_emulator
def test_the_emulator_agrees(four_bits):
    _, result, _ = four_bits
    assert worst_sqnr(*(bundle_logits(result.output, TOKENS, on) for on in ("emulator", "cpu"))) > 25


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["snapdragon-x-elite", "qcs6490"])
def test_the_binary_holds_4_bits(chip, tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.config(hidden_size=384, intermediate_size=1024))
    (tmp_path / "text.txt").write_text("a few words " * 9)
    result = build(model, tmp_path / "bundle", target=chip, bits_per_weight=4, calibration=tmp_path / "text.txt")
    assert result.bytes.binaries < 0.8 * sum(tensor.size for tensor in widths(result).values())


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits_per_weight": 3.9}, "3.9 bits"),
        ({"bits_per_weight": float("nan")}, "bits_per_weight"),
        ({"bits_per_weight": 5, "precision": "w8a16"}, "for w4a16 on the NPU"),
        ({"bits_per_weight": 5, "backend": "gpu"}, "for w4a16 on the NPU"),
    ],
)
def test_bad_budgets(options, message, model, tmp_path):
    with pytest.raises(inlay.InputError, match=message):
        build(model, tmp_path / "bundle", **options)
