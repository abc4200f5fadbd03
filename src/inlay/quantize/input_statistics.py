"""What a layer's matrix is multiplied with: rows drawn from its input, and their mean and second moments."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from inlay.graph.arrays import Floats
from inlay.graph.operators import windows

# Columns make up for each other within blocks, so that the moments take less memory than the weights.
_BLOCK = 768
# Adding to the moments costs a pass over them however few the rows are, so rows wait until there are this many.
_ROWS_AT_ONCE = 256


class InputStatistics:
    def __init__(self, columns: int, groups: int) -> None:
        """Each of the `groups` reads so many `columns` of its own."""
        self._count = 0
        self._sum = np.zeros(columns * groups)
        self._waiting: list[Floats] = []
        self._blocks: list[slice] = []
        self._moments: list[Floats] = []
        # A group of a grouped convolution has too few columns to make up for each other.
        if groups == 1:
            block_count = math.ceil(columns / _BLOCK)
            edges = np.linspace(0, columns, block_count + 1).astype(int)
            for start, end in itertools.pairwise(edges):
                self._blocks.append(slice(start, end))
                self._moments.append(np.zeros((), np.float32))

    def add(self, rows: Floats) -> None:
        self._count += len(rows)
        self._sum += rows.sum(axis=0)
        self._waiting.append(rows)
        if sum(len(waiting) for waiting in self._waiting) >= _ROWS_AT_ONCE:
            self._add_waiting_rows()

    @property
    def mean(self) -> Floats:
        return (self._sum / self._count).astype(np.float32)

    def take_moments(self) -> Iterator[tuple[slice, Floats]]:
        """Each block of columns with its second moments, which are then freed."""
        self._add_waiting_rows()
        mean = self.mean
        for block in self._blocks:
            moments = self._moments.pop(0) / self._count
            # Few rows show correlations that are not there. The mean and each column's power are surer.
            prior = np.outer(mean[block], mean[block])
            np.fill_diagonal(prior, moments.diagonal())
            shrinkage = len(moments) / (len(moments) + self._count)
            yield block, (1 - shrinkage) * moments + shrinkage * prior

    def _add_waiting_rows(self) -> None:
        if not self._waiting:
            return
        for index, block in enumerate(self._blocks):
            part = np.concatenate([rows[:, block] for rows in self._waiting])
            self._moments[index] = part.T @ part + self._moments[index]
        self._waiting.clear()


def drawn_rows(node: ir.Node, x: Floats, most: int, seed: int) -> Floats:
    """Some of the rows that the node multiplies with its matrix. Those of a convolution are its input's patches."""
    random = np.random.default_rng(seed)
    if node.op_type != "Conv":
        rows = x.reshape(-1, x.shape[-1])
        return rows[random.permutation(len(rows))[:most]]
    axes = windows(node)
    padding = [(0, 0), (0, 0)]
    spans = []
    patch_counts = [len(x)]
    for axis in axes:
        padding.append((axis.before, axis.needed_after))
        spans.append(axis.span)
        patch_counts.append(axis.output)
    patches = sliding_window_view(np.pad(x, padding), spans, tuple(range(2, x.ndim)))

    drawn = random.permutation(math.prod(patch_counts))[:most]
    batch, *positions = np.unravel_index(drawn, patch_counts)
    starts = []
    taps = []
    for position, axis in zip(positions, axes, strict=True):
        starts.append(position * axis.stride)
        taps.append(slice(None, None, axis.dilation))
    index: tuple[Any, ...] = (batch, slice(None), *starts, *taps)
    chosen: Floats = patches[index]
    return chosen.reshape(len(batch), -1)
