"""How an answer's tokens are chosen, and where it ends."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Floats

MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None
    temperature: float | None = None  # None is greedy, unless top_k or top_p asks for sampling
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        limits: dict[str, tuple[type, float, float, str]] = {
            "max_tokens": (Integral, 1, math.inf, "a whole number, 1 or more"),
            "temperature": (Real, 0, 100, "a number from 0 to 100"),
            "top_k": (Integral, 1, math.inf, "a whole number, 1 or more"),
            "top_p": (Real, 0, 1, "a number from 0 to 1"),
            "seed": (Integral, -math.inf, math.inf, "a whole number"),
        }
        for name, (kind, low, high, wanted) in limits.items():
            value = getattr(self, name)
            is_sound = isinstance(value, kind) and not isinstance(value, bool) and low <= getattr(self, name) <= high
            if value is not None and not is_sound:
                raise InputError(f"{name} is {value!r}.", f"give {wanted}")
        texts = self.stop_strings if isinstance(self.stop, str | list | tuple | None) else [self.stop]
        if len(texts) > MAX_STOP_STRINGS or not all(isinstance(t, str) and len(t) <= MAX_STOP_LENGTH for t in texts):
            raise InputError(
                f"stop is {repr(self.stop)[:60]}.",
                f"give up to {MAX_STOP_STRINGS} texts of up to {MAX_STOP_LENGTH} characters",
            )

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if text != ""]

    def chooser(self) -> Callable[[Floats], int]:
        """What picks a token from logits. Each has its own random numbers, so other answers do not affect a seed."""
        temperature = self.temperature
        if temperature is None:
            temperature = 0 if self.top_k is None and self.top_p is None else 1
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
            mass = np.exp((scores - scores.max()) / temperature).cumsum()
            if is_cut:
                mass = mass[: mass.searchsorted((self.top_p or 0) * mass[-1]) + 1]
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
