"""Round weights and biases to integers, each to the nearest."""

from typing import Any

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.quantized import QuantizedWeight

# Half of int32's range is left for the products.
_LARGEST_BIAS = 2**30


def round_weight(array: Floats, axis: int | None, least_scale: Floats | float = 1e-30) -> QuantizedWeight:
    """Symmetric int8, with a scale for each index along `axis`, or one in all. No scale is below `least_scale`."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    peak = np.maximum(array.max(axis=others), -array.min(axis=others))
    if np.shape(least_scale) != peak.shape:
        least_scale = np.asarray(least_scale).max()
    scale = np.asarray(np.maximum(peak / np.float32(127), least_scale), np.float32)
    steps = array / np.expand_dims(scale, others)
    np.rint(steps, out=steps)
    return QuantizedWeight.symmetric(steps.astype(np.int8), scale, axis)


def round_bias(array: Floats, scale: Floats) -> QuantizedWeight:
    """Round to int32, in steps of the input's scale times the weight's, which may differ along the last axis."""
    limits = np.iinfo(np.int32)
    if scale.size > 1:
        array = np.broadcast_to(array, (*array.shape[:-1], scale.size))
    integers = np.rint(array / scale.astype(np.float64)).clip(limits.min, limits.max)
    axis = None
    if scale.ndim:
        axis = array.ndim - 1
    return QuantizedWeight.symmetric(np.asarray(integers, np.int32), scale, axis)


def least_scale_for_bias(bias: Floats, input_scale: float | np.floating[Any]) -> Floats:
    """The weight scale of each channel below which its bias would overflow."""
    return np.asarray(np.abs(bias).ravel() / (input_scale * _LARGEST_BIAS), np.float32)
