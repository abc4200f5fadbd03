"""A Softmax works on the last axis, between two transposes."""

import onnx_ir as ir

from inlay.graph.values import axis_of, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    axis = axis_of(node, -1)
    scores = edit.move_axis(operand(node), axis, -1)
    probabilities = edit.op("Softmax", scores, axis=-1)
    return edit.move_axis(probabilities, -1, axis)
