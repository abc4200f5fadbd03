"""An orthogonal matrix that spreads a large value in one channel evenly over all of them."""

import math

import numpy as np

from inlay.graph.arrays import Floats

_ROWS_AT_ONCE = 1024
_LARGEST_INNER_FACTOR = 128


class Rotation:
    """Random signs, then the Kronecker product of two small orthogonal matrices with entries of nearly one size.

    Applying the two factors costs about 2 * sqrt(size) multiplications a value, where a dense matrix costs `size`.
    """

    def __init__(self, size: int, seed: int = 0) -> None:
        inner = size
        if size > _LARGEST_INNER_FACTOR:
            largest_power_of_two = size & -size
            inner = min(largest_power_of_two, _LARGEST_INNER_FACTOR)
        self._outer = _flat_orthogonal(size // inner)
        self._inner = _flat_orthogonal(inner)
        # The legacy generator's stream is frozen, so every NumPy release gives the same signs.
        self._signs = np.random.RandomState(seed).choice(np.array([-1, 1], np.float32), size)

    def __call__(self, vectors: Floats) -> Floats:
        """Rotate along the last axis."""
        outer = len(self._outer)
        inner = len(self._inner)
        mixed: Floats = (vectors * self._signs).reshape(-1, inner) @ self._inner
        if outer > 1:
            mixed = self._outer @ mixed.reshape(-1, outer, inner)
        return mixed.reshape(vectors.shape)

    def in_place(self, rows: Floats) -> Floats:
        """Rotate the rows where they lie, for a table so large that a copy would set the build's peak memory."""
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            rows[start : start + _ROWS_AT_ONCE] = self(rows[start : start + _ROWS_AT_ONCE])
        return rows

    def fold_into_reader(self, matrix: Floats, norm_scale: Floats) -> Floats:
        """Change, in place, a matrix that follows a norm, to read the rotated stream after a norm with no scale."""
        matrix *= norm_scale
        return self.in_place(matrix)


def _flat_orthogonal(size: int) -> Floats:
    """Hadamard's matrix for the factors of two in `size`, and Hartley's for the odd factor that is left."""
    if size % 2 == 0:
        half = _flat_orthogonal(size // 2) * math.sqrt(0.5)
        return np.block([[half, half], [half, -half]])
    angles = 2 * np.pi * np.outer(np.arange(size), np.arange(size)) / size
    return np.asarray((np.cos(angles) + np.sin(angles)) / math.sqrt(size), np.float32)
