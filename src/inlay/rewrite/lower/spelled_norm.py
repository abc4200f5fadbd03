"""LayerNorm and RMSNorm become means, products and an inverse square root."""

import onnx_ir as ir

from inlay.graph.values import attribute, axis_of, has_used_outputs, operand, optional, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if has_used_outputs(node, 1):
        return None
    x = operand(node)
    scale = operand(node, 1)
    bias = optional(node, 2)
    axes = list(range(axis_of(node, -1), rank(x)))

    if node.op_type == "LayerNormalization":
        x = edit.op("Sub", x, edit.op("ReduceMean", x, axes))
    mean_square = edit.op("ReduceMean", edit.op("Mul", x, x), axes)
    variance = edit.op("Add", mean_square, attribute(node, "epsilon", 1e-5))
    normed = edit.op("Mul", x, edit.op("Pow", variance, -0.5))
    scaled = edit.op("Mul", normed, scale)
    if bias is None:
        return scaled
    return edit.op("Add", scaled, bias)
