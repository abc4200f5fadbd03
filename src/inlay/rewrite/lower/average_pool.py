"""Any AveragePool or LpPool becomes a depthwise convolution that sums each window, and a Mul by its share."""

import functools

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import Window, windows
from inlay.graph.values import attribute, dims, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    axes = windows(node)
    if node.op_type == "LpPool":
        p = float(attribute(node, "p", 2))
        return edit.op("Pow", _window_sums(edit.op("Pow", edit.op("Abs", x), p), axes, edit), 1 / p)
    counts = functools.reduce(
        np.multiply.outer, [_counts(axis, attribute(node, "count_include_pad", 0)) for axis in axes]
    )
    factors = (1 / np.maximum(counts, 1)).astype(np.float32)
    return edit.op("Mul", _window_sums(x, axes, edit), factors.flat[0] if np.ptp(factors) == 0 else factors)


def _window_sums(x: ir.Value, axes: list[Window], edit: Editor) -> ir.Value:
    channels = dims(x)[1]
    return edit.op(
        "Conv",
        x,
        np.ones((channels, 1, *(axis.kernel for axis in axes)), np.float32),
        group=channels,
        strides=[axis.stride for axis in axes],
        dilations=[axis.dilation for axis in axes],
        pads=[axis.before for axis in axes] + [axis.needed_after for axis in axes],
    )


def _counts(axis: Window, with_padding: bool) -> Array:
    places = np.arange(axis.output)[:, None] * axis.stride + np.arange(axis.kernel) * axis.dilation - axis.before
    first, end = (-axis.before, axis.size + axis.after) if with_padding else (0, axis.size)
    return np.asarray(((places >= first) & (places < end)).sum(axis=1))
