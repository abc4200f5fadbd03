"""An ArgMax works on the last axis. Moving the channels there is free for a runtime that holds them last."""

import onnx_ir as ir

from inlay.graph.values import attribute, axis_of, dims, operand, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    axis = axis_of(node, 0)
    if axis == rank(operand(node)) - 1:
        return None
    scores = edit.move_axis(operand(node), axis, -1)
    last_wins = attribute(node, "select_last_index", 0)
    indices = edit.op(node.op_type, scores, axis=-1, keepdims=0, select_last_index=last_wins)
    return edit.reshape(indices, dims(node.outputs[0]))
