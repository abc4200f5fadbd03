"""A constant that would be broadcast is stored at the full size."""

import onnx_ir as ir

from inlay.graph.values import dims, operands
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def lower(node: ir.Node, edit: Editor) -> Replacement:
    whole = dims(node.outputs[0])
    small = [value for value in operands(node) if free_weight(value) is not None and dims(value) != whole]
    if not small or node.op_type == "PRelu":
        return None
    return edit.op(node.op_type, *(edit.op("Expand", v, list(whole)) if v in small else v for v in operands(node)))
