"""A ConvTranspose becomes a Conv with the kernel turned round, over its input with zeros between the elements."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import windows
from inlay.graph.values import attribute, constant, dims, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    weight = constant(node.inputs[1])
    if weight is None:
        return None

    befores = []
    afters = []
    dilations = []
    for axis, window in enumerate(windows(node), start=2):
        value = _spread(value, axis, window.stride, edit)
        size = dims(value)[axis]
        before = window.span - 1 - window.before
        after = window.output + window.span - 1 - size - before
        # A Conv takes no negative pads, so those are sliced off instead.
        value = edit.slice(value, axis, max(-before, 0), size - max(-after, 0))
        befores.append(max(before, 0))
        afters.append(max(after, 0))
        dilations.append(window.dilation)

    groups = attribute(node, "group", 1)
    kernel = _turned_round(weight, groups)
    return edit.op("Conv", value, kernel, *node.inputs[2:], group=groups, dilations=dilations, pads=befores + afters)


def _turned_round(weight: Array, groups: int) -> Array:
    """The weights with each group's inputs and outputs swapped, and their taps in reverse order."""
    group_inputs = len(weight) // groups
    grouped = weight.reshape(groups, group_inputs, *weight.shape[1:])
    swapped = grouped.swapaxes(1, 2).reshape(-1, group_inputs, *weight.shape[2:])
    spatial_axes = tuple(range(2, weight.ndim))
    return np.flip(swapped, spatial_axes).copy()


def _spread(value: ir.Value, axis: int, stride: int, edit: Editor) -> ir.Value:
    """Put `stride - 1` zeros after each element."""
    if stride == 1:
        return value
    shape = list(dims(value))
    rows = math.prod(shape[: axis + 1])
    columns = math.prod(shape[axis + 1 :])
    matrix = edit.reshape(value, [rows, columns])
    padded = edit.op("Pad", matrix, [0, 0, 0, (stride - 1) * columns])
    shape[axis] *= stride
    return edit.reshape(padded, shape)
