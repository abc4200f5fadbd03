"""Any AveragePool or LpPool becomes a depthwise convolution that sums each window, and a Mul or a root after it."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import Window, needed_pads, windows
from inlay.graph.values import attribute, dims, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    axes = windows(node)
    if node.op_type == "LpPool":
        p = float(attribute(node, "p", 2))
        powers = edit.op("Pow", edit.op("Abs", x), p)
        return edit.op("Pow", _window_sums(powers, axes, edit), 1 / p)

    with_padding = attribute(node, "count_include_pad", 0)
    counts = np.array(1)
    for window in axes:
        counts = np.multiply.outer(counts, _counted_taps(window, with_padding))
    factors = (1 / np.maximum(counts, 1)).astype(np.float32)

    sums = _window_sums(x, axes, edit)
    if factors.min() == factors.max():
        return edit.op("Mul", sums, factors.flat[0])
    return edit.op("Mul", sums, factors)


def _window_sums(x: ir.Value, axes: list[Window], edit: Editor) -> ir.Value:
    channels = dims(x)[1]
    kernel_shape = [window.kernel for window in axes]
    strides = [window.stride for window in axes]
    dilations = [window.dilation for window in axes]
    ones = np.ones((channels, 1, *kernel_shape), np.float32)
    return edit.op("Conv", x, ones, group=channels, strides=strides, dilations=dilations, pads=needed_pads(axes))


def _counted_taps(window: Window, with_padding: bool) -> Array:
    """For each output along one axis, how many taps count towards its average."""
    positions = window.tap_positions()
    if with_padding:
        is_counted = positions < window.size + window.after
    else:
        is_counted = (positions >= 0) & (positions < window.size)
    return np.asarray(is_counted.sum(axis=1))
