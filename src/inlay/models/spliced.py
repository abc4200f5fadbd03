"""Rows of embeddings among a float model's tokens. They are numbered on from the end of the vocabulary."""

from collections.abc import Sequence

import numpy as np

from inlay.graph.arrays import Array, Floats


class SplicedRows:
    def __init__(self, vocab_size: int, *, attend_both_ways: bool = False) -> None:
        self.vocab_size = vocab_size
        self.rows: list[Floats] = []
        self._attend_both_ways = attend_both_ways
        # For each row, so many more follow it in its span.
        self._following: list[int] = []

    def add(self, span: Floats) -> list[int]:
        """Returns the tokens that stand for the span's rows."""
        first = self.vocab_size + len(self.rows)
        self.rows.extend(span)
        self._following += reversed(range(len(span)))
        return list(range(first, first + len(span)))

    def embedded(self, table: Floats, tokens: Sequence[int] | Array, scale: float = 1.0) -> Floats:
        """Only the table's rows are multiplied by the scale."""
        ids = np.asarray(tokens)
        stream: Floats = table[np.minimum(ids, len(table) - 1)] * np.float32(scale)
        for place in np.flatnonzero(ids >= self.vocab_size):
            stream[place] = self.rows[ids[place] - self.vocab_size]
        return stream

    def reach(self, tokens: Sequence[int] | Array) -> Array:
        """How many later positions each token attends to."""
        reach = np.zeros(len(tokens), np.int64)
        if self._attend_both_ways:
            for place, token in enumerate(tokens):
                if token >= self.vocab_size:
                    reach[place] = self._following[token - self.vocab_size]
        return reach
