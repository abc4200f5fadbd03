"""A long 1-D convolution becomes a 2-D one, over rows that hold overlapping stretches of its input."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, dims, operand
from inlay.rewrite.editor import Editor, Operand, Replacement
from inlay.rewrite.patterns import free_weight

ROWS = 8


def lower(node: ir.Node, edit: Editor) -> Replacement:
    weight = free_weight(node.inputs[1])
    window, *other_windows = windows(node)
    if weight is None or other_windows:
        return None
    batch, channels, _ = dims(operand(node))
    outputs_per_row = math.ceil(window.output / ROWS)
    row_step = outputs_per_row * window.stride
    row_length = (outputs_per_row - 1) * window.stride + window.span
    zeros_after = (ROWS - 1) * row_step + row_length - window.before - window.size

    # The channels go last, as the HTP holds them, so that a stretch is one piece of memory.
    pieces: list[Operand] = [edit.transpose(operand(node), [0, 2, 1])]
    if window.before:
        pieces.insert(0, np.zeros((batch, window.before, channels), np.float32))
    if zeros_after > 0:
        pieces.append(np.zeros((batch, zeros_after, channels), np.float32))
    padded = edit.concat(pieces, 1)

    stretches = []
    for row in range(ROWS):
        start = row * row_step
        stretches.append(edit.slice(padded, 1, start, start + row_length))
    rows = edit.reshape(edit.concat(stretches, 1), [batch, ROWS, row_length, channels])

    image = edit.transpose(rows, [0, 3, 1, 2])
    options = {"strides": [1, window.stride], "dilations": [1, window.dilation], "group": attribute(node, "group")}
    convolved = edit.op("Conv", image, weight[:, :, None], *node.inputs[2:], **options)

    channels_last = edit.transpose(convolved, [0, 2, 3, 1])
    unfolded = edit.reshape(channels_last, [batch, ROWS * outputs_per_row, len(weight)])
    trimmed = edit.slice(unfolded, 1, 0, window.output)
    return edit.transpose(trimmed, [0, 2, 1])
