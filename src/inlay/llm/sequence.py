"""Drive the static graphs: one sequence of tokens, and the cache that belongs to it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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

    @property
    def context_length(self) -> int:
        return self.cache_shape[2]


class TokenSequence:
    def __init__(self, model: StaticModel) -> None:
        self._model = model
        self._cache_tensors = interface.cache_tensors(range(model.layers))
        self._cache = {cache.past: np.zeros(model.cache_shape, model.cache_dtype) for cache in self._cache_tensors}
        self.length = 0

    def prefill(self, tokens: Sequence[int]) -> Iterator[Floats]:
        """Append any number of tokens, a window at a time. Yields each window's logits, [tokens, vocabulary]."""
        size = self._model.prefill_length
        for start in range(0, len(tokens), size):
            yield self._step(self._model.prefill, tokens[start : start + size], size)

    def decode(self, token: int) -> Floats:
        """Append one token. Returns its logits, [1, vocabulary]."""
        return self._step(self._model.decode, [token], 1)

    def _step(self, parts: Sequence[Executor], tokens: Sequence[int], size: int) -> Floats:
        start, count = self.length, len(tokens)
        if start + count > self._model.context_length:
            raise IndexError(f"{start + count} tokens do not fit a context of {self._model.context_length}")
        ids = np.full((1, size), interface.PAD_TOKEN, np.int64)
        ids[0, :count] = tokens
        tensors = self._model.prepare.run({interface.INPUT_IDS: ids, interface.START: np.array([start], np.int64)})
        tensors |= self._cache
        for part in parts:
            tensors |= part.run(tensors)
        for cache in self._cache_tensors:
            self._cache[cache.past][:, :, start : start + count] = tensors[cache.new][:, :, :count]
        self.length += count
        return tensors[interface.LOGITS][0, :count]
