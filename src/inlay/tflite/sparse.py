"""A sparse constant of a TFLite file becomes a dense one."""

import math
from typing import Any

import numpy as np

from inlay.graph.arrays import Array

# A few bytes of a file can claim any size, so all its sparse tensors together have this limit once they are dense.
MAX_DENSE_BYTES = 2**30
_DENSE = 0


def densified(values: Array, shape: tuple[int, ...], sparsity: Any) -> Array:
    """`sparsity` is the schema's object. Raises ValueError or IndexError where it does not fit the values.

    The tensor may be cut into blocks, which adds an axis for each that is cut. The file goes through all the axes in
    an order of its own. Of a sparse one it lists, for each place on the axes before it, the indices that have values.
    """
    order = [int(axis) for axis in sparsity.traversalOrder]
    blocked_axes = [] if sparsity.blockMap is None else [int(axis) for axis in sparsity.blockMap]
    if sorted(order) != list(range(len(shape) + len(blocked_axes))) or len(sparsity.dimMetadata) != len(order):
        raise ValueError("its axes are in no order")

    # Each column is a place on the axes so far.
    places = np.zeros((0, 1), np.int64)
    for level in sparsity.dimMetadata:
        count = places.shape[1]
        if level.format == _DENSE:
            if not 0 < count * level.denseSize <= math.prod(shape):
                raise ValueError("it has more places than elements")
            repeats = np.full(count, level.denseSize)
            indices = np.tile(np.arange(level.denseSize), count)
        else:
            repeats = np.diff(np.asarray(level.arraySegments.values, np.int64))
            indices = np.asarray(level.arrayIndices.values if repeats.any() else (), np.int64)
            if repeats.sum() != len(indices):
                raise ValueError("its segments do not fit its indices")
        places = np.vstack([np.repeat(places, repeats, axis=1), indices])

    coordinates = places[np.argsort(order)]
    for block, axis in enumerate(blocked_axes, start=len(shape)):
        block_size = sparsity.dimMetadata[order.index(block)].denseSize
        coordinates[axis] = coordinates[axis] * block_size + coordinates[block]
    if len(values) != places.shape[1]:
        raise ValueError("its values do not fit its indices")
    dense = np.zeros(math.prod(shape), values.dtype)
    dense[np.ravel_multi_index(tuple(coordinates[: len(shape)]), shape)] = values
    return dense.reshape(shape)
