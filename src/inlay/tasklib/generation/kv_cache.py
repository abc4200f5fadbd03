"""One sequence's keys and values, held as the graphs read them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array, Zeros
from inlay.models import interface


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    kv_heads: int
    head_size: int
    dtype: str
    keys_are_columns: bool  # A head's keys lie as [head size, context], whatever shape the graphs declare.
    declares_columns: bool = False  # The graphs declare them so, and give a step's new keys as columns too.

    @property
    def bytes_a_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * np.dtype(self.dtype).itemsize


class Cache:
    def __init__(self, layout: CacheLayout, length: int, zeros: Zeros = np.zeros) -> None:
        self._layout = layout
        self._zeros = zeros
        self._allocate(length)

    def resize(self, length: int) -> None:
        if length != self._length:
            kept = min(length, self._length)
            earlier = self._rows
            self._allocate(length)
            for name, rows in self._rows.items():
                rows[:, :, :kept] = earlier[name][:, :, :kept]

    def write(self, tensors: Mapping[str, Array], start: int, taken: slice) -> None:
        """Put these of a step's new rows at `start`."""
        for name, rows in self._rows.items():
            new = tensors[name].swapaxes(2, 3) if name in self._given_as_columns else tensors[name]
            new = new[:, :, taken]
            rows[:, :, start : start + new.shape[2]] = new

    def clear(self, start: int, end: int) -> None:
        for rows in self._rows.values():
            rows[:, :, start:end] = 0

    def _allocate(self, length: int) -> None:
        layout = self._layout
        self._length = length
        self.tensors: dict[str, Array] = {}
        self._rows: dict[str, Array] = {}  # the same memory, a row to a token, by the name of a step's new rows
        self._given_as_columns: set[str] = set()
        for name in interface.cache_tensors(range(layout.layers)):
            shape = (1, layout.kv_heads, length, layout.head_size)
            if name.kind == "k" and layout.declares_columns:
                shape = (1, layout.kv_heads, layout.head_size, length)
                self._given_as_columns.add(name.new)
            self.tensors[name.past] = self._zeros(shape, layout.dtype)
            rows = np.asarray(self.tensors[name.past])
            if name.kind == "k" and layout.keys_are_columns:
                rows = rows.reshape(1, layout.kv_heads, layout.head_size, length).swapaxes(2, 3)
            self._rows[name.new] = rows
