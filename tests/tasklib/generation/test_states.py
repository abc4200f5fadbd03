"""Each kind of state, and that whatever keeps or reuses one gives the answer of plain decoding."""

import numpy as np
import pydantic
import pytest

import inlay
from inlay.bundle.folder import Bundle
from inlay.models import interface
from inlay.models.states import StateSpec, key_value_cache
from inlay.tasklib.chat import runner
from inlay.tasklib.decoders.scoring import Passage, score
from inlay.tasklib.generation.cache_pool import CachePool
from inlay.tasklib.generation.sequence import Graphs, StaticModel, TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tasklib.generation.state_buffers import States
from tests.support.language_models import random_tokens
from tests.support.stored_bundles import STORED

VOCABULARY = 258
CONTEXT = 48
WINDOW = 4
KEPT = 6
RECURRENT = StateSpec(
    kind="recurrent", input="past_sum", output="new_sum", shape=(1,), dtype="uint16", zero_point=2**15
)
RECENT = StateSpec(kind="window", input="past_rows", output="new_rows", shape=(KEPT, 1), dtype="float32")
CROSS = StateSpec(kind="cross_attention", input="sound", output="encoded", shape=(2,), dtype="float32")
# This bundle lends its tokenizer, its chat template and its n-grams for drafts.
LENDER = STORED / "format-2/tasks/gpt2"


def letter_logits(number):
    logits = np.zeros(VOCABULARY, np.float32)
    logits[ord("a") + int(number) % 26] = 5
    return logits


def recurrent_sum(tokens, start=2**15):
    for token in tokens:
        start = (31 * start + token) % 2**16
    return start


def recent_sum(tokens):
    return np.dot(([0] * KEPT + list(tokens))[-KEPT:], np.arange(1, KEPT + 1))


def expected_logits(spec, tokens):
    """What the toy decoder must give after these tokens, computed with no state."""
    return letter_logits(recurrent_sum(tokens) if spec is RECURRENT else recent_sum(tokens))


class Prepare:
    def run(self, tensors):
        real_count = (tensors[interface.INPUT_IDS] != interface.PAD_TOKEN).sum()
        return {**tensors, interface.LAST: np.int32([real_count - 1])}


class Part:
    """A decoder whose next token is a letter that depends on all that its one state holds."""

    def __init__(self, spec):
        self.spec = spec

    def run(self, tensors):
        ids = tensors[interface.INPUT_IDS][0]
        real = ids[: tensors[interface.LAST].item() + 1].tolist()
        past = tensors[self.spec.input].ravel().tolist()
        if self.spec is RECURRENT:
            number = recurrent_sum(real, past[0])
            new = np.uint16([number])
        else:
            number = recent_sum(past + real)
            new = ids[:, None].astype(np.float32)
        return {self.spec.output: new, interface.LOGITS: letter_logits(number)[None, None]}


class DraftPart:
    def run(self, tensors):
        raise AssertionError("a tree of guesses reached a state that cannot take one")


def toy_model(spec, **settings):
    graphs = Graphs(prefill=[Part(spec)], decode=[Part(spec)], draft=[DraftPart()])
    return StaticModel(Prepare(), {CONTEXT: graphs}, WINDOW, [spec], draft_length=4, **settings)


def plain_answer(spec, prompt, count):
    text = list(prompt)
    for _ in range(count):
        text.append(int(expected_logits(spec, text).argmax()))
    return text[len(prompt) :]


@pytest.fixture(params=[RECURRENT, RECENT], ids=lambda spec: spec.kind)
def spec(request):
    return request.param


@pytest.fixture
def session(spec, monkeypatch):
    monkeypatch.setattr(runner, "static_model", lambda *_: toy_model(spec))
    with inlay.Session(LENDER, on="cpu", drafts=True) as opened:
        yield opened


@pytest.mark.parametrize("layout", ["rows", "columns", "columns_declared_as_rows"])
def test_a_full_cache_lies_as_its_layout_says_through_a_resize_and_a_rewind(layout):
    keys, _ = key_value_cache(0, 2, 3, "float32", layout)
    states = States([keys], 4)
    new = np.arange(1, 25, dtype=np.float32).reshape(1, 2, 4, 3)
    states.write({"new_k0": new.swapaxes(2, 3) if layout == "columns" else new}, 0, slice(3))
    states.resize(5)
    states.rewind(2)

    expected = np.zeros((1, 2, 5, 3), np.float32)
    expected[:, :, :2] = new[:, :, :2]
    held = states.tensors["past_k0"]
    assert held.shape == ((1, 2, 3, 5) if layout == "columns" else (1, 2, 5, 3))
    assert held.tobytes() == (expected if layout == "rows" else expected.swapaxes(2, 3)).tobytes()


@pytest.mark.parametrize("layout", ["rows", "columns", "columns_declared_as_rows"])
def test_a_sliding_cache_is_what_a_fresh_one_would_be_after_any_steps_rewinds_and_resizes(layout):
    keys, _ = key_value_cache(0, 2, 3, "float32", layout, window=6)
    random = np.random.default_rng(0)
    states = States([keys], 4)
    text = np.zeros((1, 2, 0, 3), np.float32)
    for _ in range(200):
        length = text.shape[2]
        # A step may be longer than the window, and ends in padding.
        count = int(random.integers(1, 9))
        if length + count > 30 or random.random() < 0.3:
            text = text[:, :, : random.integers(length + 1)]
            states.rewind(text.shape[2])
            continue
        context = min(context for context in (4, 12, 30) if context >= length + count)
        states.resize(context)
        new = random.random((1, 2, 9, 3), np.float32)
        states.write({"new_k0": new.swapaxes(2, 3) if layout == "columns" else new}, length, slice(count))
        text = np.concatenate([text, new[:, :, :count]], axis=2)

        ring = np.zeros((1, 2, min(context, 6), 3), np.float32)
        for position in range(text.shape[2]):
            ring[:, :, position % 6] = text[:, :, position]
        assert states.tensors[keys.input].tobytes() == (ring if layout == "rows" else ring.swapaxes(2, 3)).tobytes()


def test_padding_reaches_no_state_in_turns_of_prefill_and_decode(spec):
    class Reference:
        def logits(self, sequences):
            for tokens in sequences:
                for end in range(1, len(tokens) + 1):
                    yield expected_logits(spec, tokens[:end])

    tokens = random_tokens(41)
    scores = score(toy_model(spec), Reference(), [Passage(tokens[:-1], tokens[1:])], decoded_per_window=3)
    assert (scores.overall.tokens, scores.overall.kl, list(scores.by_graph)) == (40, 0, ["prefill", "decode"])


def test_a_state_refuses_to_go_back_to_what_it_has_lost(spec):
    sequence = TokenSequence(toy_model(spec))
    tokens = random_tokens(9)
    list(sequence.prefill(tokens))
    assert sequence.reusable_length([*tokens, 1]) == 9
    assert sequence.reusable_length([*tokens[:5], 1, 2]) == 4  # There is a snapshot before each window.
    with pytest.raises(ValueError, match="cannot go back"):
        sequence.rewind(5)
    sequence.rewind(4)
    np.testing.assert_array_equal(sequence.decode(7)[0], expected_logits(spec, [*tokens[:4], 7]))
    sequence.rewind(0)
    np.testing.assert_array_equal(sequence.decode(7)[0], expected_logits(spec, [7]))


def test_only_the_last_snapshots_are_kept(spec):
    sequence = TokenSequence(toy_model(spec))
    tokens = random_tokens(25)
    list(sequence.prefill(tokens))
    assert [sequence.reusable_length([*tokens[:length], 1, 2]) for length in (11, 13, 23)] == [0, 12, 20]


def test_a_window_that_has_dropped_no_row_can_be_rewound():
    sequence = TokenSequence(toy_model(RECENT))
    tokens = random_tokens(KEPT)
    list(sequence.prefill(tokens))
    assert sequence.reusable_length([*tokens[:3], 1, 2]) == 3
    sequence.rewind(3)
    np.testing.assert_array_equal(sequence.decode(1)[0], expected_logits(RECENT, [*tokens[:3], 1]))


def test_a_prefix_is_reused_where_the_state_stands_or_has_a_snapshot(spec):
    pool = CachePool(toy_model(spec))
    tokens = random_tokens(16)
    reused = []
    for prompt in (tokens[:8], tokens[:14], tokens):
        with pool.lease(prompt) as sequence:
            reused.append(sequence.length)
            *_, logits = sequence.prefill(prompt[sequence.length :])
        np.testing.assert_array_equal(logits[0], expected_logits(spec, prompt))
    assert reused == [0, 8, 12]


def test_a_change_of_longropes_factors_reads_the_text_into_an_empty_state(spec):
    sequence = TokenSequence(toy_model(spec, short_factors_end=3))
    list(sequence.prefill([5, 6, 7]))
    np.testing.assert_array_equal(sequence.decode(8)[0], expected_logits(spec, [5, 6, 7, 8]))


def test_a_session_with_drafts_answers_as_plain_decoding_does_again_and_again(spec, session):
    for reused in (0, 8):
        answer = session.complete("abc abc abc", max_tokens=12)
        "".join(answer)
        assert (answer.tokens, answer.cached_tokens) == (plain_answer(spec, answer.prompt_tokens, 12), reused)


def test_a_conversation_goes_on_from_its_state_and_from_a_snapshot_after_an_edit(spec, session):
    chat = session.conversation()

    def reused_in_a_turn():
        answer = chat.generate("x", max_tokens=2)
        "".join(answer)
        assert answer.tokens == plain_answer(spec, answer.prompt_tokens, 2)
        return answer.cached_tokens

    assert reused_in_a_turn() == 0
    assert reused_in_a_turn() > KEPT
    del chat.messages[2:]
    assert reused_in_a_turn() == 17


def test_cross_attention_is_written_once_and_outlasts_a_rewind():
    heard = []

    class Attending(Part):
        def run(self, tensors):
            heard.append(tensors["sound"].tolist())
            return super().run(tensors)

    parts = [Attending(RECURRENT)]
    sequence = TokenSequence(StaticModel(Prepare(), {CONTEXT: Graphs(parts, parts)}, 1, [RECURRENT, CROSS]))
    sequence.attend_to({"encoded": np.float32([1, 2])})
    sequence.decode(1)
    sequence.rewind(0)
    sequence.decode(1)
    sequence.attend_to({"encoded": np.float32([3, 4])})
    assert sequence.length == 0
    sequence.decode(1)
    assert heard == [[1, 2], [1, 2], [3, 4]]


def test_genai_needs_a_cache_and_a_stage_that_reads_any_other_state():
    settings = settings_of(Bundle.open(LENDER))
    first_layer = settings.states[:2]
    assert settings.genai_stages == ("write",)
    assert settings.changed(states=(*first_layer, RECURRENT)).genai_stages == ("read", "write")
    assert settings.changed(states=(RECURRENT,)).genai_stages == ()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"kind": "full_cache"}, 'needs "context"'),
        ({"shape": ("context", 1)}, "only for a cache"),
        ({"window": 4}, 'needs a "window" if it is a sliding cache'),
        ({"shape": (3,)}, "an axis of tokens"),
        ({"zero_point": 1}, "cannot have the zero point"),
    ],
)
def test_a_description_that_contradicts_itself_is_refused(changes, words):
    with pytest.raises(pydantic.ValidationError, match=words):
        StateSpec.model_validate(RECENT.model_dump() | changes)
