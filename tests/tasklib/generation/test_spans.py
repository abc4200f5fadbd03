"""A prompt of tokens and rows of embeddings."""

import dataclasses

import numpy as np
import pytest

import inlay
from inlay.backends.qnn.decoder_weights import GpuWeights
from inlay.load.models.llm import open_llm
from inlay.models.folding import FoldedWeights
from inlay.quantize.decoder.conditioned import NpuWeights
from inlay.tasklib.chat.prompts import SpanPrompt
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.spans import EmbeddingSpan, flatten
from tests.support import tiny
from tests.support.language_models import build, load_model, random_tokens
from tests.support.logits import mixed_logits, worst_sqnr
from tests.support.stored_bundles import STORED

TOKENS = random_tokens(30)


def table_of(model, conditioning):
    return conditioning(FoldedWeights(open_llm(model).weights())).embedding()


def logits_of(decoder, spans):
    return np.concatenate(list(TokenSequence(decoder).prefill(flatten(spans), every_position=True)), dtype=np.float32)


def with_rows(rows):
    """The rows start and end inside a prefill window."""
    return [TOKENS[:11], EmbeddingSpan(rows), TOKENS[21:]]


@pytest.fixture(scope="module")
def rows(model):
    return table_of(model, NpuWeights)[TOKENS[11:21]]


def test_the_tables_own_rows_give_what_their_tokens_give(built, rows):
    decoder = load_model(built.output)
    expected = logits_of(decoder, [TOKENS])
    # The stored table has 8 bits, and these rows are its floats.
    assert worst_sqnr(logits_of(decoder, with_rows(rows)), expected) > 25
    assert worst_sqnr(logits_of(decoder, with_rows(rows[::-1])), expected) < 5


@pytest.mark.slow
def test_in_fp16_they_give_the_very_same(model, tmp_path):
    decoder = load_model(build(model, tmp_path / "bundle", backend="gpu").output)
    rows = table_of(model, GpuWeights)[TOKENS[11:21]]
    np.testing.assert_array_equal(logits_of(decoder, with_rows(rows)), logits_of(decoder, [TOKENS]))


def test_rows_beyond_the_encodings_range_saturate(built, rows):
    decoder = load_model(built.output)
    loud = logits_of(decoder, with_rows(np.sign(rows) * 1e4))
    np.testing.assert_array_equal(loud, logits_of(decoder, with_rows(np.sign(rows) * 3e4)))


def test_a_prefix_is_reused_only_for_the_same_rows(built, rows):
    def ask(session, spans):
        answer = session.generate(SpanPrompt(spans), max_tokens=6, logprobs=True)
        "".join(answer)
        return answer.cached_tokens, answer.logprobs

    other_rows = rows.copy()
    other_rows[-1] = rows[0]
    with inlay.Session(built.output, on="cpu") as session:
        _, alone = ask(session, with_rows(other_rows))
    with inlay.Session(built.output, on="cpu") as session:
        _, first = ask(session, with_rows(rows))
        assert ask(session, with_rows(rows.copy())) == (24, first)
        assert ask(session, with_rows(other_rows)) == (8, alone)
        placeholders = [TOKENS[:11], [0] * 10, TOKENS[21:]]
        assert ask(session, placeholders)[0] == 8
    assert alone != first


def test_rows_are_read_again_when_longropes_factors_change(built, rows):
    decoder = load_model(built.output)
    # The tiny model has no LongRoPE, so reading again must change nothing.
    changing = dataclasses.replace(decoder, short_factors_end=24)
    items = flatten(with_rows(rows))
    items[19:24] = TOKENS[19:24]
    assert worst_sqnr(mixed_logits(changing, items), mixed_logits(decoder, items)) > 40


@pytest.mark.parametrize(
    ("make_spans", "words"),
    [
        (lambda rows: [EmbeddingSpan(rows[0])], "give a matrix"),
        (lambda rows: [EmbeddingSpan(rows * np.nan)], "infinite or NaN"),
        (lambda rows: [EmbeddingSpan(rows[:, 1:])], "the decoder takes"),
        (lambda rows: [EmbeddingSpan(rows, placeholder=-1)], "names the token -1"),
        (lambda rows: [[10_000]], "names the token 10000"),
        (lambda rows: [EmbeddingSpan(rows)] * 7, "70 tokens long"),
        (lambda rows: [], "empty"),
    ],
)
def test_bad_spans_are_refused(built, rows, make_spans, words):
    with inlay.Session(built.output, on="cpu") as session, pytest.raises(inlay.InputError) as refusal:
        "".join(session.generate(SpanPrompt(make_spans(rows))))
    assert words in f"{refusal.value.cause} {refusal.value.next_step}"


def test_a_bundle_whose_graph_takes_no_rows_refuses_them():
    decoder = load_model(STORED / "format-2/llm-npu-8-bits")
    with pytest.raises(inlay.InputError, match="takes only tokens"):
        logits_of(decoder, [EmbeddingSpan(np.ones((1, 32)))])


@pytest.mark.slow
def test_rows_get_their_learned_positions(tmp_path):
    source = tiny.write_model(tmp_path / "model", tiny.config("gpt2"))
    decoder = load_model(build(source, tmp_path / "bundle", backend="gpu").output)
    rows = table_of(source, GpuWeights)[TOKENS[11:21]]
    assert worst_sqnr(logits_of(decoder, with_rows(rows)), logits_of(decoder, [TOKENS])) > 45
