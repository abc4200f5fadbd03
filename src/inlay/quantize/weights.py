"""Round weights to integers, each to the nearest."""

from __future__ import annotations

import numpy as np

from inlay.graph.arrays import Array, Floats


def least_weight_scale(input_scale: float, output_scale: float) -> float:
    """At 16 bits the HTP writes garbage for a channel whose input, weight and output scales combine to below 2^-24."""
    return 2**-22 * output_scale / input_scale


def round_per_channel(matrix: Floats, axis: int, least_scale: float = 1e-30) -> tuple[Array, Floats]:
    """Symmetric int8, with one scale for each index along `axis`."""
    peak = np.maximum(matrix.max(axis=1 - axis, keepdims=True), -matrix.min(axis=1 - axis, keepdims=True))
    scale = np.maximum(peak / 127, least_scale).astype(np.float32)
    steps = matrix / scale
    return np.rint(steps, out=steps).astype(np.int8), scale.ravel()
