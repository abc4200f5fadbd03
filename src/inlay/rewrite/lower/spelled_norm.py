"""LayerNorm and RMSNorm become means, products and an inverse square root."""

import onnx_ir as ir

from inlay.graph.values import attribute, axis_of, is_used, operand, optional, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if any(map(is_used, node.outputs[1:])):
        return None
    x = operand(node)
    bias = optional(node, 2)
    axes = list(range(axis_of(node, -1), rank(x)))
    if node.op_type == "LayerNormalization":
        x = edit.op("Sub", x, edit.op("ReduceMean", x, axes))
    variance = edit.op("Add", edit.op("ReduceMean", edit.op("Mul", x, x), axes), attribute(node, "epsilon", 1e-5))
    scaled = edit.op("Mul", edit.op("Mul", x, edit.op("Pow", variance, -0.5)), operand(node, 1))
    return edit.op("Add", scaled, bias) if bias else scaled
