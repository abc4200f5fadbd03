"""Sum, Mean, Max and Min of any number of tensors become steps of two."""

import onnx_ir as ir

from inlay.graph.values import operands
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type in ("Max", "Min"):
        pairwise = node.op_type
    else:
        pairwise = "Add"
    result, *others = operands(node)
    for value in others:
        result = edit.op(pairwise, result, value)
    if node.op_type == "Mean":
        return edit.op("Mul", result, 1 / len(node.inputs))
    return result
