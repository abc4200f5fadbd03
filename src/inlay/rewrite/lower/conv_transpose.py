"""A ConvTranspose becomes a Conv with the kernel turned round, over its input with zeros between the elements."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, constant, dims, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    weight = constant(node.inputs[1])
    groups = attribute(node, "group", 1)
    if weight is None:
        return None
    axes = windows(node)
    befores = []
    afters = []
    for index, axis in enumerate(axes, start=2):
        value = _spread(value, index, axis.stride, edit)
        before = axis.span - 1 - axis.before
        size = dims(value)[index]
        after = axis.output + axis.span - 1 - size - before
        value = edit.slice(value, index, max(-before, 0), size - max(-after, 0))
        befores.append(max(before, 0))
        afters.append(max(after, 0))
    taps = weight.shape[2:]
    flipped = weight.reshape(groups, len(weight) // groups, *weight.shape[1:]).swapaxes(1, 2)
    flipped = np.flip(flipped.reshape(-1, len(weight) // groups, *taps), tuple(range(2, weight.ndim)))
    dilations = [axis.dilation for axis in axes]
    return edit.op(
        "Conv", value, flipped.copy(), *node.inputs[2:], group=groups, dilations=dilations, pads=befores + afters
    )


def _spread(value: ir.Value, axis: int, stride: int, edit: Editor) -> ir.Value:
    """Put `stride - 1` zeros after each element."""
    if stride == 1:
        return value
    shape = list(dims(value))
    rows = math.prod(shape[: axis + 1])
    rest = math.prod(shape[axis + 1 :])
    wide = edit.op("Pad", edit.reshape(value, [rows, rest]), [0, 0, 0, (stride - 1) * rest])
    shape[axis] *= stride
    return edit.reshape(wide, shape)
