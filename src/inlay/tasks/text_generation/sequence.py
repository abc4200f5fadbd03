"""Drive the static graphs: one sequence of tokens, and the cache that belongs to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.models import interface
from inlay.tasks.text_generation.kv_cache import Cache, CacheLayout


class Executor(Protocol):
    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Run one graph on those of `tensors` that it reads."""


@dataclass(frozen=True)
class Graphs:
    """The graphs of one context length, part by part."""

    prefill: Sequence[Executor]
    decode: Sequence[Executor]


@dataclass(frozen=True)
class StaticModel:
    prepare: Executor
    contexts: Mapping[int, Graphs]
    prefill_length: int
    cache: CacheLayout
    head: Executor | None = None  # gives the logits of a whole window, where prefill gives its last token's
    guard: AbstractContextManager[object] = field(default_factory=nullcontext)  # around each step

    @property
    def context_length(self) -> int:
        return max(self.contexts)


class TokenSequence:
    def __init__(self, model: StaticModel) -> None:
        self._model = model
        self._cache = Cache(model.cache, min(model.contexts))
        self._tokens: list[int] = []
        self._prefilled = 0  # the leading tokens that went through prefill in windows counted from the start

    @property
    def length(self) -> int:
        return len(self._tokens)

    @property
    def is_full(self) -> bool:
        return len(self._tokens) == self._model.context_length

    def shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens are here. Never all, as the last is read again for its logits."""
        pairs = zip(self._tokens, prompt[:-1], strict=False)
        return next((index for index, (a, b) in enumerate(pairs) if a != b), min(self.length, len(prompt) - 1))

    def windows_shared_with(self, prompt: Sequence[int]) -> int:
        """How many of the prompt's tokens are here, in whole windows that a fresh start would compute alike."""
        size = self._model.prefill_length
        return min(self.shared_with(prompt), self._prefilled) // size * size

    def rewind(self, length: int) -> None:
        self._cache.clear(length, self.length)
        self._prefilled = min(self._prefilled, length)
        del self._tokens[length:]

    def prefill(self, tokens: Sequence[int], *, every_position: bool = False) -> Iterator[Floats]:
        """Append any number of tokens, a window at a time. Yields each window's last logits, [1, vocabulary], or with
        `every_position` all of them."""
        size = self._model.prefill_length
        for start in range(0, len(tokens), size):
            is_aligned = self._prefilled == self.length and not self.length % size
            logits = self._step(tokens[start : start + size], is_prompt=True, every_position=every_position)
            self._prefilled = self.length if is_aligned else self._prefilled
            yield logits

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        return self._step([token], is_prompt=False)

    def _step(self, tokens: Sequence[int], *, is_prompt: bool, every_position: bool = False) -> Floats:
        model = self._model
        start = self.length
        count = len(tokens)
        longest = model.context_length
        if start + count > longest:
            raise IndexError(f"{start + count} tokens do not fit a context of {longest}")
        context = min(length for length in model.contexts if length >= start + count)
        parts = model.contexts[context].prefill if is_prompt else model.contexts[context].decode
        self._cache.resize(context)
        ids = np.full((1, model.prefill_length if is_prompt else 1), interface.PAD_TOKEN, np.int64)
        ids[0, :count] = tokens
        with model.guard:
            tensors = model.prepare.run({interface.INPUT_IDS: ids, interface.START: np.array([start], np.int64)})
            tensors |= self._cache.tensors
            if context < longest:
                tensors[interface.MASK] = np.delete(tensors[interface.MASK], slice(context, longest), axis=-1)
            for part in parts:
                tensors |= part.run(tensors)
            logits: Floats = tensors[interface.LOGITS][0]
            if every_position and count > 1:
                logits = np.concatenate([self._earlier_logits(parts[-1], tensors, count - 1), logits])
        self._cache.write(tensors, start, count)
        self._tokens += tokens
        return logits

    def _earlier_logits(self, last_part: Executor, tensors: dict[str, Array], count: int) -> Floats:
        """The logits of a window's earlier positions. A device has no graph for them, and is asked for each."""
        if self._model.head:
            return self._model.head.run(tensors)[interface.LOGITS][0, :count]
        asked = (tensors | {interface.LAST: np.array([place], np.int32)} for place in range(count))
        return np.concatenate([last_part.run(each)[interface.LOGITS][0] for each in asked])
