"""Any Pad becomes slices, gathers and a Concat."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import pad_amounts
from inlay.graph.values import attribute, dims, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    amounts = pad_amounts(node)
    mode = attribute(node, "mode", "constant")
    if amounts is None or value.dtype is None:
        return None
    fill = optional(node, 2)
    if fill is None:
        fill = edit.constant(np.zeros((), value.dtype.numpy()))

    for axis, (before, after) in enumerate(amounts):
        # A negative amount crops.
        value = edit.slice(value, axis, max(-before, 0), dims(value)[axis] - max(-after, 0))
        before = max(before, 0)
        after = max(after, 0)
        if mode == "constant":
            pieces = [value]
            if before:
                pieces.insert(0, _border(value, axis, before, fill, edit))
            if after:
                pieces.append(_border(value, axis, after, fill, edit))
            value = edit.concat(pieces, axis)
        else:
            # NumPy has the same modes under the same names, so padding the indices tells where to read.
            indices = np.pad(np.arange(dims(value)[axis]), (before, after), mode)
            value = edit.take(value, axis, indices)
    return value


def _border(value: ir.Value, axis: int, size: int, fill: ir.Value, edit: Editor) -> ir.Value:
    shape = list(dims(value))
    shape[axis] = size
    return edit.op("Expand", fill, shape)
