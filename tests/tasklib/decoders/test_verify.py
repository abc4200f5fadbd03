"""`inlay verify` on a language model: its measures, its reference, and what it records."""

import json
import math
import shutil

import numpy as np
import pytest

import inlay
from inlay.tasklib.decoders.scoring import compare, cut_passages
from tests.support import tiny
from tests.support.language_models import CONTEXT, build
from tests.support.logits import transformers_logits
from tests.support.vendors import needs_emulator

TEXT = "The tide came in over the flats, and the birds went up in one grey sheet, turning as they rose. " * 3


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def test_the_measures_on_a_case_worked_by_hand():
    kl, agrees, loss, reference_loss = compare(np.log([0.25, 0.75]) + 7, np.log([0.6, 0.4]), following=1)
    assert kl == pytest.approx(0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.75))
    assert (agrees, loss, reference_loss) == (False, pytest.approx(-math.log(0.75)), pytest.approx(-math.log(0.4)))


@pytest.mark.parametrize("opening", [[], [99]])
@pytest.mark.parametrize("limit", [1, 7, 8, 9, 100])
def test_passages_predict_each_token_once(opening, limit):
    passages = cut_passages(list(range(20)), opening, 8, limit)
    assert [token for passage in passages for token in passage.following] == list(range(not opening, 20))[:limit]
    for passage in passages:
        assert len(passage.tokens) <= 8
        assert passage.tokens[: len(opening)] == opening
        assert passage.tokens[1:] == passage.following[:-1]


def test_the_reference_perplexity_is_that_of_transformers(model, bundle, text):
    result = inlay.verify(bundle, text=text, tokens=CONTEXT, on="cpu")
    tokens = list(TEXT.encode()[: CONTEXT + 1])
    logits = transformers_logits(model, tokens[:-1]).astype(float)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(CONTEXT), tokens[1:]]
    assert result.reference_perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4)
    assert result.perplexity == pytest.approx(result.reference_perplexity, rel=0.03)
    assert 0 < result.kl < 0.005
    assert result.graphs["prefill"].tokens + result.graphs["decode"].tokens == result.tokens == CONTEXT
    assert result.graphs["decode"].tokens >= 7


def test_another_model_fails_verification(bundle, tmp_path):
    result = inlay.verify(bundle, tokens=100, reference=tiny.write_model(tmp_path / "other", seed=5), max_kl=0.1)
    assert result.kl > 1
    assert result.top1 < 0.2
    assert result.passed is False


@needs_emulator
def test_the_bundle_records_the_latest_result_for_each_place(bundle, text):
    inlay.verify(bundle, text=text, tokens=10, on="cpu")
    emulated = inlay.verify(bundle, text=text, on="emulator")
    assert "compiled apart" in emulated.ran
    assert set(emulated.graphs) == {"prefill", "decode"}
    assert emulated.kl < 0.005
    on_cpu = inlay.verify(bundle, text=text, tokens=5000, on="cpu")
    assert "of the 5,000 tokens asked for" in on_cpu.warnings[0]
    recorded = json.loads((bundle / "inlay.json").read_text())["verified"]
    assert [(entry["ran_on"], entry["kl"]) for entry in recorded] == [("emulator", emulated.kl), ("cpu", on_cpu.kl)]


@pytest.mark.slow
def test_a_source_that_has_moved_is_asked_for(model, tmp_path):
    build(shutil.copytree(model, tmp_path / "model"), tmp_path / "bundle")
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(inlay.InputError, match="--reference"):
        inlay.verify(tmp_path / "bundle")
    assert inlay.verify(tmp_path / "bundle", reference=model, tokens=20, max_kl=0.01).passed


def test_bad_input(bundle, text, tmp_path):
    with pytest.raises(inlay.InputError, match="vocabulary"):
        inlay.verify(bundle, reference=tiny.write_model(tmp_path / "other", tiny.config(vocab_size=300)))
    with pytest.raises(inlay.InputError, match="0 tokens"):
        inlay.verify(bundle, tokens=0)
    with pytest.raises(inlay.InputError, match="KL limit"):
        inlay.verify(bundle, max_kl=math.nan)
    text.write_text("a")
    with pytest.raises(inlay.InputError, match="too short"):
        inlay.verify(bundle, text=text)
