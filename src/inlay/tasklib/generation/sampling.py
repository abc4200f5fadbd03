"""How an answer's tokens are chosen, and where it ends."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats

MAX_LOGIT_BIAS = 100
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_TOP_LOGPROBS = 20


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float | None = None  # None is greedy, unless top_k, top_p or min_p asks for sampling
    top_k: int | None = None  # 0 is no limit
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None  # This and the next count the answer's tokens, as OpenAI's do.
    presence_penalty: float | None = None
    repetition_penalty: float | None = None  # This counts the prompt's too, as that of `transformers` does.
    logit_bias: Mapping[int, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None  # how many of the likeliest tokens to record beside each chosen one

    def __post_init__(self) -> None:
        limits: dict[str, tuple[type, float, float, str]] = {
            "max_tokens": (Integral, 1, math.inf, "a whole number, 1 or more"),
            "temperature": (Real, 0, 100, "a number from 0 to 100"),
            "top_k": (Integral, 0, math.inf, "a whole number, 1 or more, or 0 for no limit"),
            "top_p": (Real, 0, 1, "a number from 0 to 1"),
            "seed": (Integral, -math.inf, math.inf, "a whole number"),
            "min_p": (Real, 0, 1, "a number from 0 to 1"),
            "frequency_penalty": (Real, -2, 2, "a number from -2 to 2"),
            "presence_penalty": (Real, -2, 2, "a number from -2 to 2"),
            "repetition_penalty": (Real, 0.01, 100, "a number from 0.01 to 100, where 1 changes nothing"),
            "top_logprobs": (Integral, 0, MAX_TOP_LOGPROBS, f"a whole number from 0 to {MAX_TOP_LOGPROBS}"),
        }
        for name, (kind, low, high, wanted) in limits.items():
            value = getattr(self, name)
            is_sound = isinstance(value, kind) and not isinstance(value, bool) and low <= getattr(self, name) <= high
            if value is not None and not is_sound:
                raise InputError(f"{name} is {value!r}.", f"give {wanted}")
        if not isinstance(self.logprobs, bool | None):
            raise InputError(f"logprobs is {self.logprobs!r}.", "give True, and a number as top_logprobs")
        biases = self.logit_bias or {}
        if not isinstance(biases, Mapping) or not all(
            isinstance(token, Integral) and isinstance(bias, Real) and abs(bias) <= MAX_LOGIT_BIAS
            for token, bias in biases.items()
        ):
            raise InputError(f"logit_bias is {repr(biases)[:60]}.", "map token ids to numbers from -100 to 100")
        texts = self.stop_strings if isinstance(self.stop, str | list | tuple | None) else [self.stop]
        if len(texts) > MAX_STOP_STRINGS or not all(isinstance(t, str) and len(t) <= MAX_STOP_LENGTH for t in texts):
            raise InputError(
                f"stop is {repr(self.stop)[:60]}.",
                f"give up to {MAX_STOP_STRINGS} texts of up to {MAX_STOP_LENGTH} characters",
            )

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Each option that was not given takes its default, and so does each token that `logit_bias` does not name."""
        taken = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if "logit_bias" in defaults and self.logit_bias is not None:
            taken["logit_bias"] = {**defaults["logit_bias"], **self.logit_bias}
        return replace(self, **taken)

    @property
    def records_logprobs(self) -> bool:
        return bool(self.logprobs or self.top_logprobs)

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text != ""]

    def adjusted(self, logits: Floats, prompt: Sequence[int], answer: Sequence[int]) -> Floats:
        """With the penalties and the biases."""
        if not (self.repetition_penalty or self.frequency_penalty or self.presence_penalty or self.logit_bias):
            return logits
        logits = logits.astype(np.float32)
        if penalty := self.repetition_penalty:
            seen = np.unique([*prompt, *answer])
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        used, counts = np.unique(np.array(answer, int), return_counts=True)
        logits[used] -= (self.frequency_penalty or 0) * counts + (self.presence_penalty or 0)
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        return logits

    def chooser(self) -> Callable[[Floats], int]:
        """What picks a token from logits. Each has its own random numbers, so other answers do not affect a seed."""
        temperature = self.temperature
        if temperature is None:
            asks_for_sampling = self.top_k or self.top_p is not None or self.min_p is not None
            temperature = 1 if asks_for_sampling else 0
        if temperature < 1e-5:
            return lambda logits: int(logits.argmax())
        random = np.random.default_rng(None if self.seed is None else int(self.seed) % 2**64)

        def choose(logits: Floats) -> int:
            tokens = np.arange(len(logits))
            if self.top_k and self.top_k < len(logits):
                tokens = np.argpartition(logits, -self.top_k)[-self.top_k :]
            if is_cut := self.top_p is not None and self.top_p < 1:
                tokens = tokens[np.argsort(logits[tokens])[::-1]]
            scores = logits[tokens].astype(np.float64)
            shares = np.exp((scores - scores.max()) / temperature)
            if is_cut:
                mass = shares.cumsum()
                shares = shares[: mass.searchsorted((self.top_p or 0) * mass[-1]) + 1]
            mass = np.where(shares >= (self.min_p or 0), shares, 0).cumsum()
            return int(tokens[min(mass.searchsorted(random.random() * mass[-1], "right"), len(mass) - 1)])

        return choose


def until_stop(pieces: Iterable[str], stops: Sequence[str], on_stop: Callable[[], None]) -> Iterator[str]:
    """The text before the first stop string. What may be the start of one waits until that is clear."""
    held = ""
    for piece in pieces:
        held += piece
        if places := [place for stop in stops if (place := held.find(stop)) >= 0]:
            held = held[: min(places)]
            on_stop()
            break
        clear = next(i for i in range(len(held) + 1) if i == len(held) or any(s.startswith(held[i:]) for s in stops))
        if clear:
            piece = held[:clear]
            held = held[clear:]
            yield piece
    if held:
        yield held


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())
