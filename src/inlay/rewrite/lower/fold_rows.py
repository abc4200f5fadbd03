"""A long 1-D convolution becomes a 2-D one, over rows that hold overlapping stretches of its input."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, dims, operand
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

ROWS = 8


def lower(node: ir.Node, edit: Editor) -> Replacement:
    weight = free_weight(node.inputs[1])
    (axis, *others) = windows(node)
    if weight is None or others:
        return None
    (batch, channels, _) = dims(operand(node))
    width = -(-axis.output // ROWS)
    step = width * axis.stride
    reach = (width - 1) * axis.stride + axis.span
    after = max((ROWS - 1) * step + reach - axis.before - axis.size, 0)
    # The channels go last, as the HTP holds them, so that a stretch is one piece of memory.
    ends = [[np.zeros((batch, count, channels), np.float32)] if count else [] for count in (axis.before, after)]
    padded = edit.concat([*ends[0], edit.transpose(operand(node), [0, 2, 1]), *ends[1]], 1)
    stretches = [edit.slice(padded, 1, row * step, row * step + reach) for row in range(ROWS)]
    rows = edit.reshape(edit.concat(stretches, 1), [batch, ROWS, reach, channels])
    options = {"strides": [1, axis.stride], "dilations": [1, axis.dilation], "group": attribute(node, "group")}
    folded = edit.op("Conv", edit.transpose(rows, [0, 3, 1, 2]), weight[:, :, None], *node.inputs[2:], **options)
    flat = edit.reshape(edit.transpose(folded, [0, 2, 3, 1]), [batch, ROWS * width, len(weight)])
    return edit.transpose(edit.slice(flat, 1, 0, axis.output), [0, 2, 1])
