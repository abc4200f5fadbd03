"""How an answer's tokens are chosen, and where its text ends."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from inlay.graph.arrays import Floats
from inlay.models.sampling_options import SamplingOptions

_LEAST_TEMPERATURE = 1e-5


class Sampling(SamplingOptions):
    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Each option that was not given takes its default, and so does each token that `logit_bias` does not name."""
        options = dict(self)
        for name, default in defaults.items():
            if options[name] is None:
                options[name] = default
            elif name == "logit_bias":
                options[name] = {**default, **options[name]}
        return type(self)(**options)

    @property
    def records_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @property
    def stop_strings(self) -> list[str]:
        if not self.stop:
            return []
        if isinstance(self.stop, str):
            return [self.stop]
        return [text for text in self.stop if text]

    def adjusted(self, logits: Floats, prompt: Sequence[int], answer: Sequence[int]) -> Floats:
        """The logits with the penalties and the biases."""
        if not (self.repetition_penalty or self.frequency_penalty or self.presence_penalty or self.logit_bias):
            return logits
        logits = logits.astype(np.float32)
        if self.repetition_penalty:
            seen = np.unique([*prompt, *answer])
            logits[seen] *= np.where(logits[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        used, counts = np.unique(np.array(answer, int), return_counts=True)
        logits[used] -= (self.frequency_penalty or 0) * counts + (self.presence_penalty or 0)
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        return logits

    def chooser(self) -> Callable[[Floats], int]:
        """What picks a token from logits. Each has its own random numbers, so other answers do not affect a seed."""
        temperature = self._temperature()
        if temperature < _LEAST_TEMPERATURE:
            return _greedy
        seed = self.seed
        if seed is not None:
            seed %= 2**64
        random = np.random.default_rng(seed)
        return lambda logits: self._sample(logits, temperature, random)

    def _temperature(self) -> float:
        if self.temperature is not None:
            return self.temperature
        if self.top_k or self.top_p is not None or self.min_p is not None:
            return 1
        return 0

    def _sample(self, logits: Floats, temperature: float, random: np.random.Generator) -> int:
        tokens = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            tokens = np.argpartition(logits, -self.top_k)[-self.top_k :]
        top_p = 1 if self.top_p is None else self.top_p
        if top_p < 1:
            likeliest_first = np.argsort(logits[tokens])[::-1]
            tokens = tokens[likeliest_first]

        # A token's weight is its probability relative to that of the likeliest one.
        scores = logits[tokens].astype(np.float64)
        weights = np.exp((scores - scores.max()) / temperature)
        if top_p < 1:
            cumulative = weights.cumsum()
            nucleus_size = cumulative.searchsorted(top_p * cumulative[-1]) + 1
            weights = weights[:nucleus_size]
        if self.min_p:
            weights = np.where(weights >= self.min_p, weights, 0)

        cumulative = weights.cumsum()
        drawn = cumulative.searchsorted(random.random() * cumulative[-1], "right")
        return int(tokens[min(drawn, len(cumulative) - 1)])


def _greedy(logits: Floats) -> int:
    return int(logits.argmax())


def until_stop(pieces: Iterable[str], stops: Sequence[str], on_stop: Callable[[], None]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one waits until that is clear."""
    held = ""
    for piece in pieces:
        held += piece
        places = [held.find(stop) for stop in stops if stop in held]
        if places:
            held = held[: min(places)]
            on_stop()
            break
        clear_length = length_before_partial_match(held, stops)
        if clear_length:
            clear = held[:clear_length]
            held = held[clear_length:]
            yield clear
    if held:
        yield held


def length_before_partial_match(text: str, marks: Sequence[str]) -> int:
    """How much of the text comes before an ending that more text could make into one of the marks."""
    for start in range(len(text)):
        ending = text[start:]
        if any(mark.startswith(ending) for mark in marks):
            return start
    return len(text)


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())
