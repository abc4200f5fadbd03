"""Moving size between a matrix's inputs and its weights keeps the model, and makes its rounding better."""

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.models.blocks.mlp import equalize_neurons
from inlay.models.layer import Layer
from inlay.quantize.decoder import head_basis
from inlay.quantize.gptq import Gptq, round_rows, round_to_8_bits
from inlay.quantize.rounding import round_weight
from tests.support import tiny
from tests.support.language_models import build, random_tokens
from tests.support.logits import bundle_logits, worst_sqnr
from tests.support.vendors import needs_emulator


def error_at_4_bits(matrix, inputs):
    codes, scales = round_rows(matrix.T, Gptq.of_tokens([inputs]))
    return np.mean((inputs @ (codes.T * scales - matrix)) ** 2)


def test_equalized_neurons_compute_the_same_and_round_better():
    random = np.random.default_rng(0)
    down, up, bias, gates = (
        random.normal(size=shape).astype(np.float32) for shape in [(64, 200), (200, 8), 200, (2000, 200)]
    )
    layer = Layer({"down": down * random.lognormal(0, 0.6, 200).astype(np.float32), "up": up}, {"up": bias}, {})
    state = random.normal(size=(2000, 8)).astype(np.float32)

    def result_and_error():
        gated = gates * layer.project("up", state)
        return layer.project("down", gated), error_at_4_bits(layer.matrices["down"].T, gated)

    expected, error = result_and_error()
    equalize_neurons(layer)
    result, even_error = result_and_error()
    assert worst_sqnr(result, expected) > 100
    assert even_error < 0.7 * error


def test_at_8_bits_columns_make_up_for_each_other():
    random = np.random.default_rng(0)
    matrix = random.normal(size=(300, 40)).astype(np.float32)  # more inputs than are factored at once
    inputs = (random.normal(size=(2000, 30)) @ random.normal(size=(30, 300))).astype(np.float32)
    nearest = round_weight(matrix, 1)
    compensated = round_to_8_bits(matrix.T, Gptq.of_tokens([inputs]), nearest.scale).T * nearest.scale
    errors = [np.mean((inputs @ (rounded - matrix)) ** 2) for rounded in (compensated, nearest.real())]
    assert errors[0] < 0.3 * errors[1]


@needs_emulator
@pytest.mark.slow
def test_a_wide_head_gets_a_basis_within_the_budget(tmp_path, monkeypatch, empty_cache):
    def with_a_shared_direction(made):
        made["lm_head.weight"] += 4 * made["lm_head.weight"][0].copy()

    model = tiny.write_model(tmp_path / "model", tiny.config(vocab_size=2048), change=with_a_shared_direction)
    kl, agreement = {}, {}
    for name, least_outputs in (("with", 16), ("without", 1000)):
        monkeypatch.setattr(head_basis, "_LEAST_OUTPUTS_AN_INPUT", least_outputs)
        monkeypatch.setenv("INLAY_CACHE_DIR", str(empty_cache / name))
        assert build(model, tmp_path / name, bits_per_weight=4.6, draft_length=4).bits_per_weight <= 4.6
        graph = ir.load(tmp_path / name / "portable/part0_draft.onnx").graph
        assert ("head.basis" in graph.initializers) == (name == "with")
        kl[name] = inlay.verify(tmp_path / name, on="cpu").kl
        places = (bundle_logits(tmp_path / name, random_tokens(30), place) for place in ("emulator", "cpu"))
        agreement[name] = worst_sqnr(*places)
    assert kl["with"] < 0.7 * kl["without"]
    assert agreement["with"] > max(agreement["without"] - 3, 20)
