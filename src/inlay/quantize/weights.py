"""Round weights to integers and put them in a store."""

from __future__ import annotations

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.store import WeightStore
from inlay.quantize.encodings import Encoding


def least_weight_scale(input_scale: float, output_scale: float) -> float:
    """At 16 bits the HTP writes garbage for a channel whose input, weight and output scales combine to below 2^-24."""
    return 2**-22 * output_scale / input_scale


def round_per_channel(matrix: Floats, axis: int, least_scale: float = 1e-30) -> tuple[Array, Floats]:
    """Symmetric int8, with one scale for each index along `axis`."""
    peak = np.maximum(matrix.max(axis=1 - axis, keepdims=True), -matrix.min(axis=1 - axis, keepdims=True))
    scale = np.maximum(peak / 127, least_scale).astype(np.float32)
    steps = matrix / scale
    return np.rint(steps, out=steps).astype(np.int8), scale.ravel()


def store_weight(store: WeightStore, name: str, weight: Floats, least_scale: float = 1e-30) -> Encoding | None:
    """A matrix [inputs, outputs] becomes int8, with its outputs' scales stored beside it.

    A vector (a bias, a norm's scale) meets 16-bit activations, so it becomes uint16, and its encoding is returned.
    """
    if weight.ndim == 2:
        integers, scale = round_per_channel(weight, 1, least_scale)
        store.add(name, integers)
        store.add(f"{name}/scale", scale)
        return None
    encoding = Encoding.uint16(float(weight.min()), float(weight.max()))
    store.add(name, encoding.quantize(weight))
    return encoding
