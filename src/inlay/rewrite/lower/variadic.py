"""Sum, Mean, Max and Min of any number of tensors become steps of two."""

import onnx_ir as ir

from inlay.graph.values import operands
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    total, *others = operands(node)
    for value in others:
        total = edit.op(node.op_type if node.op_type in ("Max", "Min") else "Add", total, value)
    return edit.op("Mul", total, 1 / len(node.inputs)) if node.op_type == "Mean" else total
