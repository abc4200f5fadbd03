"""Transcribe one window: run the encoder once, and then the decoder a token at a time."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from inlay.errors import InputError, VendorError
from inlay.graph.arrays import Array, Floats, Zeros
from inlay.load.media.audio import CancelledError
from inlay.models import interface as decoder_interface
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper import interface
from inlay.models.whisper.features import features
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasklib.generation.sequence import Graphs, StaticModel, TokenSequence
from inlay.tasklib.generation.token_loop import generate_tokens
from inlay.tasks.speech.settings import SpeechSettings

Graph = Callable[[Mapping[str, Array]], Mapping[str, Array]]

# The first try is greedy. A decoder that loops is tried again at higher temperatures, seeded so that results repeat.
_TEMPERATURES = (0.0, 0.4, 0.8)
_LEAST_REPEATS = 4
_LEAST_LOOP_TOKENS = 24
# A window has no speech if the model is sure of that, or thinks it likely and is unsure of its own words.
_SURELY_NO_SPEECH = 0.85
_LIKELY_NO_SPEECH = 0.6
_UNSURE_LOG_PROBABILITY = -1.0
_PROMPT_MARK = "<|startofprev|>"


@dataclass(frozen=True)
class SpeechModel:
    settings: SpeechSettings
    tokenizer: Tokenizer
    encoder: Graph
    decoder: Graph
    zeros: Zeros = np.zeros
    # This is entered around each run of a graph.
    guard: AbstractContextManager[object] = field(default_factory=contextlib.nullcontext)

    def new_sequence(self) -> TokenSequence:
        """The decoder's states, for one recording at a time."""
        parts = [_Decoder(self.decoder)]
        decoder = StaticModel(
            prepare=_TokenAndPosition(),
            contexts={self.settings.context_length: Graphs(prefill=parts, decode=parts)},
            prefill_length=1,
            states=self.settings.states,
            guard=self.guard,
            zeros=self.zeros,
        )
        return TokenSequence(decoder)

    @property
    def prompt_mark(self) -> int | None:
        """The token that opens a prompt, if the model has it."""
        return self.tokenizer.id_of(_PROMPT_MARK)

    def prompt_tokens(self, prompt: object) -> list[int]:
        """What `transformers` calls the `prompt_ids` of a caller's text. An empty text has none."""
        if prompt is None:
            return []
        if not isinstance(prompt, str):
            raise InputError(f"the prompt is a {type(prompt).__name__}.", "give a str")
        if not prompt.strip():
            return []
        mark = self.prompt_mark
        if mark is None:
            raise InputError(f"the model has no token {_PROMPT_MARK}, so it takes no prompt.", "leave the prompt out")
        tokens = self.tokenizer.encode(f" {prompt.strip()}")
        if max(tokens) >= self.settings.tokens.end:
            special = self.tokenizer.decode([max(tokens)], with_special=True)
            raise InputError(f"the prompt has the special token {special}.", "take it out")
        if len(tokens) > self.settings.longest_prompt:
            raise InputError(
                f"the prompt is {len(tokens):,} tokens long, and the bundle takes {self.settings.longest_prompt}.",
                "shorten it to the names and terms that matter",
            )
        return [mark, *tokens]


class _TokenAndPosition:
    """Prepares a step's inputs. Whisper's decoder makes its embeddings and its mask itself."""

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        return {
            interface.TOKEN: tensors[decoder_interface.INPUT_IDS].astype(np.int32),
            interface.POSITION: tensors[decoder_interface.START].astype(np.int32).reshape(1, 1),
        }


@dataclass(frozen=True)
class _Decoder:
    """The decoder's graph, with its logits as finite floats."""

    graph: Graph

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self.graph(tensors)
        stored = outputs[interface.LOGITS]
        logits = stored.astype(np.float32).reshape(1, 1, -1)
        if stored.dtype.kind == "u":
            # Their zero point is left in, as only the differences between logits matter.
            logits *= interface.LOGIT_STEP
        if not np.isfinite(logits).all():
            raise VendorError(
                "the model's output is infinite or NaN for this recording.",
                "build it with --calibration recordings, as fp16 may have overflowed",
            )
        return {**outputs, decoder_interface.LOGITS: logits}


@dataclass
class Hypothesis:
    """What the decoder wrote for one window."""

    language: str
    no_speech_probability: float
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)
    # Every token that was chosen has one: the end token too, and those of a loop that was then cut off.
    log_probabilities: list[float] = field(default_factory=list)
    # It is finished if the model ended it, and not the end of the cache or a loop.
    is_finished: bool = False
    loops: bool = False

    @property
    def mean_log_probability(self) -> float:
        return sum(self.log_probabilities) / max(len(self.log_probabilities), 1)

    @property
    def is_speech(self) -> bool:
        is_unsure = self.mean_log_probability < _UNSURE_LOG_PROBABILITY
        if is_unsure or self.loops:
            return self.no_speech_probability < _LIKELY_NO_SPEECH
        return self.no_speech_probability < _SURELY_NO_SPEECH


def decode_window(
    model: SpeechModel,
    sequence: TokenSequence,
    samples: Floats,
    language: str | None,
    is_cancelled: Callable[[], bool] = lambda: False,
    prompt: Sequence[int] = (),
) -> Hypothesis:
    """With no language, it is detected. Once it is cancelled, it raises CancelledError before the next step.

    The `prompt` is what `SpeechModel.prompt_tokens` gave.
    """
    settings = model.settings
    special = settings.tokens

    def feed(token: int) -> Floats:
        if is_cancelled():
            raise CancelledError
        logits: Floats = sequence.decode(token)[0]
        return logits

    inputs = {interface.FEATURES: features(samples, settings.mel_bins, settings.window)}
    if is_cancelled():
        raise CancelledError
    with model.guard:
        sequence.attend_to(model.encoder(inputs))

    logits = feed(special.start)
    no_speech_probability = float(np.exp(_log_probability(logits, special.no_speech)))
    if not language:
        language = max(special.languages, key=lambda code: logits[special.languages[code]])
    if prompt:
        # The language and the silence were judged from the sound alone, so that a prompt can sway neither.
        sequence.rewind(0)
    opening = [*prompt, *special.prompt(language)]
    for token in opening[sequence.length :]:
        logits = feed(token)
    if no_speech_probability >= _SURELY_NO_SPEECH:
        return Hypothesis(language, no_speech_probability)

    looping = []
    for temperature in _TEMPERATURES:
        sequence.rewind(len(opening))
        hypothesis = Hypothesis(language, no_speech_probability, temperature)
        _generate(hypothesis, model, sequence, logits, Sampling(temperature=temperature, seed=0), is_cancelled)
        if not hypothesis.loops:
            return hypothesis
        looping.append(hypothesis)
    return looping[0]


def _generate(
    hypothesis: Hypothesis,
    model: SpeechModel,
    sequence: TokenSequence,
    first_logits: Floats,
    sampling: Sampling,
    is_cancelled: Callable[[], bool],
) -> None:
    """Add tokens to the hypothesis, until it ends, loops or fills the cache."""
    special = model.settings.tokens
    sample = sampling.chooser()

    def choose(logits: Floats) -> int:
        allowed = special.allowed(logits, hypothesis.tokens)
        token = sample(allowed)
        hypothesis.log_probabilities.append(_log_probability(allowed, token))
        return token

    for chosen in generate_tokens(sequence, first_logits, choose, [special.end]):
        if chosen.stop_reason == "end_token":
            hypothesis.is_finished = True
            return
        hypothesis.tokens.append(chosen.token)
        repetition = _first_repetition(hypothesis.tokens, special.end)
        if repetition:
            del hypothesis.tokens[_first_word_start(hypothesis.tokens, repetition, model.tokenizer) :]
            hypothesis.loops = True
            return
        if not chosen.stop_reason and is_cancelled():
            raise CancelledError


def _log_probability(logits: Floats, token: int) -> float:
    top = logits.max()
    return float(logits[token] - top - np.log(np.exp(logits - top).sum()))


def _first_repetition(tokens: Sequence[int], end_of_text: int) -> range:
    """Where the text first repeats itself, if it ends with the same words many times over. Times do not count."""
    places = [place for place, token in enumerate(tokens) if token < end_of_text]
    text = [tokens[place] for place in places]
    for period in range(1, len(text) // _LEAST_REPEATS + 1):
        loop_length = max(_LEAST_REPEATS * period, _LEAST_LOOP_TOKENS)
        start = len(text) - loop_length
        if start >= 0 and text[start:-period] == text[start + period :]:
            last_of_first_round = places[start + period - 1]
            first_of_third_round = places[start + 2 * period]
            return range(last_of_first_round + 1, first_of_third_round)
    return range(0)


def _first_word_start(tokens: Sequence[int], repetition: range, tokenizer: Tokenizer) -> int:
    """A repetition may start inside a word, whose first letters are not part of the loop."""
    for place in repetition:
        if tokenizer.decode([tokens[place]]).startswith(" "):
            return place
    return repetition[0]
