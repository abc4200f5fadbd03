"""Drive the static graphs: one sequence of tokens, and the cache that belongs to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.llm import interface


class Executor(Protocol):
    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Run one graph on those of `tensors` that it reads."""


@dataclass(frozen=True)
class StaticModel:
    prepare: Executor
    prefill: Sequence[Executor]
    decode: Sequence[Executor]
    prefill_length: int
    layers: int
    cache_shape: tuple[int, int, int, int]  # 1, KV heads, context length, head size
    cache_dtype: str
    guard: AbstractContextManager[object] = field(default_factory=nullcontext)  # around each step

    @property
    def context_length(self) -> int:
        return self.cache_shape[2]


class TokenSequence:
    def __init__(self, model: StaticModel) -> None:
        self._model = model
        names = interface.cache_tensors(range(model.layers))
        self._block = np.zeros((len(names), *model.cache_shape), model.cache_dtype)
        self._cache = {cache.past: rows for cache, rows in zip(names, self._block, strict=True)}
        self._new_rows = [cache.new for cache in names]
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
        """Those of them that a fresh start would compute in the very same steps."""
        size = self._model.prefill_length
        return min(self.shared_with(prompt), self._prefilled) // size * size

    def rewind(self, length: int) -> None:
        self._block[..., length : self.length, :] = 0
        self._prefilled = min(self._prefilled, length)
        del self._tokens[length:]

    def prefill(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """Append any number of tokens, a window at a time. Yields each window's logits, [tokens, vocabulary]."""
        size = self._model.prefill_length
        for start in range(0, len(tokens), size):
            is_aligned = self._prefilled == self.length and not self.length % size
            logits = self._step(self._model.prefill, tokens[start : start + size], size)
            self._prefilled = self.length if is_aligned else self._prefilled
            yield logits

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        return self._step(self._model.decode, [token], 1)

    def _step(self, parts: Sequence[Executor], tokens: Sequence[int], size: int) -> Floats:
        start, count = self.length, len(tokens)
        if start + count > self._model.context_length:
            raise IndexError(f"{start + count} tokens do not fit a context of {self._model.context_length}")
        ids = np.full((1, size), interface.PAD_TOKEN, np.int64)
        ids[0, :count] = tokens
        with self._model.guard:
            feeds = {interface.INPUT_IDS: ids, interface.START: np.array([start], np.int64)}
            tensors = self._model.prepare.run(feeds) | self._cache
            for part in parts:
                tensors |= part.run(tensors)
        self._block[..., start : start + count, :] = np.array([tensors[name] for name in self._new_rows])[
            ..., :count, :
        ]
        self._tokens += tokens
        return tensors[interface.LOGITS][0, :count]
