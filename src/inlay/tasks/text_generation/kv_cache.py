"""One sequence's keys and values, held as the graphs read them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from inlay.graph.arrays import Array
from inlay.models import interface


@dataclass(frozen=True)
class CacheLayout:
    layers: int
    kv_heads: int
    head_size: int
    dtype: str
    keys_are_columns: bool  # A head's keys lie as [head size, context], whatever shape the graphs declare.

    @property
    def bytes_a_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size * np.dtype(self.dtype).itemsize


class Cache:
    def __init__(self, layout: CacheLayout, length: int) -> None:
        self._layout = layout
        names = interface.cache_tensors(range(layout.layers))
        self._names = names[0::2], names[1::2]
        self._allocate(length)

    def resize(self, length: int) -> None:
        if length != self._length:
            kept = min(length, self._length)
            earlier = self._rows
            self._allocate(length)
            for new, old in zip(self._rows, earlier, strict=True):
                new[..., :kept, :] = old[..., :kept, :]

    def write(self, tensors: Mapping[str, Array], start: int, taken: slice) -> None:
        """Put these of a step's new rows at `start`."""
        for rows, names in zip(self._rows, self._names, strict=True):
            new = np.array([tensors[name.new][..., taken, :] for name in names])
            rows[..., start : start + new.shape[-2], :] = new

    def clear(self, start: int, end: int) -> None:
        for rows in self._rows:
            rows[..., start:end, :] = 0

    def _allocate(self, length: int) -> None:
        layout = self._layout
        heads = (layout.layers, 1, layout.kv_heads)
        keys, values = blocks = np.zeros((2, *heads, length, layout.head_size), layout.dtype)
        self.tensors = {
            name.past: tensor
            for names, block in zip(self._names, blocks, strict=True)
            for name, tensor in zip(names, block, strict=True)
        }
        if layout.keys_are_columns:
            keys = keys.reshape(*heads, layout.head_size, length).swapaxes(-1, -2)
        self._length = length
        self._rows = (keys, values)
