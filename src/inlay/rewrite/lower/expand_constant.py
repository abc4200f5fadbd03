"""A constant that would be broadcast is stored at the full size."""

import onnx_ir as ir

from inlay.graph.values import dims, operands
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type == "PRelu":
        return None
    full_shape = dims(node.outputs[0])
    inputs = []
    for value in operands(node):
        if free_weight(value) is not None and dims(value) != full_shape:
            value = edit.op("Expand", value, list(full_shape))
        inputs.append(value)
    if inputs == operands(node):
        return None
    return edit.op(node.op_type, *inputs)
