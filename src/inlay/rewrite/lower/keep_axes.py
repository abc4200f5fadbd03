"""A reduction keeps its axes, and a reshape then drops them."""

import onnx_ir as ir

from inlay.graph.values import attribute, attributes, dims
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if attribute(node, "keepdims", 1):
        return None
    options = attributes(node) | {"keepdims": 1}
    reduced = edit.op(node.op_type, *node.inputs, **options)
    return edit.reshape(reduced, dims(node.outputs[0]))
