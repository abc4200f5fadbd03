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
    fill = optional(node, 2) or edit.constant(np.zeros((), value.dtype.numpy()))
    for axis, (before, after) in enumerate(amounts):
        value = edit.slice(value, axis, max(-before, 0), dims(value)[axis] - max(-after, 0))
        before = max(before, 0)
        after = max(after, 0)
        shape = dims(value)
        if mode == "constant":
            ends = [
                [edit.op("Expand", fill, [*shape[:axis], n, *shape[axis + 1 :]])] if n else [] for n in (before, after)
            ]
            value = edit.concat([*ends[0], value, *ends[1]], axis)
        else:
            value = edit.take(value, axis, np.pad(np.arange(shape[axis]), (before, after), mode))
    return value
