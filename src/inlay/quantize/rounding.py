"""Round weights and biases to integers, each to the nearest."""

from typing import Any

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.quantized import QuantizedWeight

_LARGEST_BIAS = 2**30  # half of int32, which leaves room for the products


def round_weight(array: Floats, axis: int | None, least_scale: Floats | float = 1e-30) -> QuantizedWeight:
    """Symmetric int8, with a scale for each index along `axis`, or one in all. No scale is below `least_scale`."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    peak = np.maximum(array.max(axis=others), -array.min(axis=others))
    least = least_scale if np.shape(least_scale) == peak.shape else np.max(least_scale)
    scale = np.asarray(np.maximum(peak / np.float32(127), least), np.float32)
    steps = array / np.expand_dims(scale, others)
    return QuantizedWeight.symmetric(np.rint(steps, out=steps).astype(np.int8), scale, axis)


def round_bias(array: Floats, scale: Floats) -> QuantizedWeight:
    """Round to int32, in steps of the input's scale times the weight's, which may differ along the last axis."""
    limits = np.iinfo(np.int32)
    if scale.size > 1:
        array = np.broadcast_to(array, (*array.shape[:-1], scale.size))
    integers = np.rint(array / scale.astype(np.float64)).clip(limits.min, limits.max)
    return QuantizedWeight.symmetric(np.asarray(integers, np.int32), scale, array.ndim - 1 if scale.ndim else None)


def least_scale_for_bias(bias: Floats, input_scale: float | np.floating[Any]) -> Floats:
    """The weight scale of each channel below which its bias would overflow."""
    return np.asarray(np.abs(bias).ravel() / (input_scale * _LARGEST_BIAS), np.float32)
