"""Write down one window: the encoder once, and then the decoder a token at a time."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from inlay.errors import VendorError
from inlay.graph.arrays import Array, Floats, Zeros
from inlay.load.media.audio import CancelledError
from inlay.models.tokenizer import Tokenizer
from inlay.models.whisper import interface
from inlay.models.whisper.features import features
from inlay.tasklib.generation.kv_cache import Cache
from inlay.tasklib.generation.sampling import Sampling
from inlay.tasks.speech.settings import SpeechSettings

Graph = Callable[[Mapping[str, Array]], Mapping[str, Array]]

# Greedy first. A decoder that loops is tried again with more and more chance, seeded so that results repeat.
_TEMPERATURES = (0.0, 0.4, 0.8)
_LEAST_REPEATS = 4
_LEAST_LOOP_TOKENS = 24
# A window has no speech if the model is sure of that, or thinks it likely and is unsure of its own words.
_SURELY_NO_SPEECH = 0.85
_LIKELY_NO_SPEECH = 0.6
_UNSURE_LOG_PROBABILITY = -1.0


@dataclass(frozen=True)
class SpeechModel:
    settings: SpeechSettings
    tokenizer: Tokenizer
    encoder: Graph
    decoder: Graph
    zeros: Zeros = np.zeros
    guard: AbstractContextManager[object] = field(default_factory=contextlib.nullcontext)  # around each graph's run


@dataclass
class Heard:
    language: str
    no_speech: float  # its probability
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0  # of all the tokens
    is_finished: bool = False  # The model ended it, and not the end of the cache or a loop.
    loops: bool = False

    @property
    def is_speech(self) -> bool:
        is_unsure = self.log_probability / (len(self.tokens) + 1) < _UNSURE_LOG_PROBABILITY
        return self.no_speech < (_LIKELY_NO_SPEECH if is_unsure or self.loops else _SURELY_NO_SPEECH)


class Listener:
    """Has the caches for one recording at a time."""

    def __init__(self, model: SpeechModel, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        self._model = model
        self._tokens = model.settings.tokens
        self._is_cancelled = is_cancelled
        self._cache = Cache(model.settings.cache, model.settings.context_length, model.zeros)
        self._sound: dict[str, Array] = {}
        self._position = 0

    def hear(self, samples: Floats, language: str | None) -> Heard:
        """With no language, it is detected. Raises CancelledError between two steps."""
        settings = self._model.settings
        made = self._run(
            self._model.encoder, {interface.FEATURES: features(samples, settings.mel_bins, settings.window)}
        )
        for name, array in made.items():  # Every step reads them, so they go where the graphs read most cheaply.
            if name not in self._sound:
                self._sound[name] = self._model.zeros(array.shape, array.dtype.name)
            np.asarray(self._sound[name])[...] = array

        self._rewind(0)
        logits = self._step(self._tokens.start)
        no_speech = float(np.exp(_log_probability(logits, self._tokens.no_speech)))
        languages = self._tokens.languages
        language = language or max(languages, key=lambda code: logits[languages[code]])
        for token in self._tokens.prompt(language)[1:]:
            logits = self._step(token)
        opening = self._position
        tries = []
        for temperature in _TEMPERATURES if no_speech < _SURELY_NO_SPEECH else ():
            self._rewind(opening)
            tries.append(heard := Heard(language, no_speech))
            self._write(heard, logits, Sampling(temperature=temperature, seed=0))
            if not heard.loops:
                return heard
        return tries[0] if tries else Heard(language, no_speech)

    def _write(self, heard: Heard, logits: Floats, sampling: Sampling) -> None:
        choose = sampling.chooser()
        while True:
            logits = self._tokens.allowed(logits, heard.tokens)
            token = choose(logits)
            heard.log_probability += _log_probability(logits, token)
            if token == self._tokens.end:
                heard.is_finished = True
                return
            heard.tokens.append(token)
            if repeats := _second_round(heard.tokens, self._tokens.end):
                # A round may start inside a word, whose first letters are not part of the loop.
                words = (at for at in repeats if self._model.tokenizer.decode([heard.tokens[at]]).startswith(" "))
                del heard.tokens[next(words, repeats[0]) :]
                heard.loops = True
                return
            if self._position == self._model.settings.context_length:
                return
            logits = self._step(token)

    def _rewind(self, position: int) -> None:
        self._cache.clear(position, self._position)
        self._position = position

    def _step(self, token: int) -> Floats:
        place = {
            interface.TOKEN: np.array([[token]], np.int32),
            interface.POSITION: np.array([[self._position]], np.int32),
        }
        made = self._run(self._model.decoder, place | self._cache.tensors | self._sound)
        self._cache.write(made, self._position, slice(None))
        self._position += 1
        given = made[interface.LOGITS].ravel()
        # Their zero point is left in, as only the differences between logits matter.
        logits: Floats = given.astype(np.float32) * (interface.LOGIT_STEP if given.dtype.kind == "u" else 1)
        if not np.isfinite(logits).all():
            raise VendorError(
                "the model's output is infinite or NaN for this recording.",
                "build it with --calibration recordings, as fp16 may have overflowed",
            )
        return logits

    def _run(self, graph: Graph, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        if self._is_cancelled():
            raise CancelledError
        with self._model.guard:
            return graph(inputs)


def _log_probability(logits: Floats, token: int) -> float:
    top = logits.max()
    return float(logits[token] - top - np.log(np.exp(logits - top).sum()))


def _second_round(tokens: Sequence[int], end_of_text: int) -> Sequence[int]:
    """Where the text first repeats itself, if it ends with the same words many times over. Times do not count."""
    places = [place for place, token in enumerate(tokens) if token < end_of_text]
    text = [tokens[place] for place in places]
    for period in range(1, len(text) // _LEAST_REPEATS + 1):
        span = max(_LEAST_REPEATS * period, _LEAST_LOOP_TOKENS)
        if span <= len(text) and text[-span:-period] == text[period - span :]:
            return range(places[period - span - 1] + 1, places[2 * period - span])
    return ()
