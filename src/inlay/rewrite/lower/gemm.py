"""Gemm becomes a MatMul and an Add, with alpha and beta folded into its constants."""

import onnx_ir as ir

from inlay.graph.values import attribute, is_float, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    left = operand(node)
    right = operand(node, 1)
    if attribute(node, "transA", 0):
        left = edit.transpose(left, [1, 0])
    if attribute(node, "transB", 0):
        right = edit.transpose(right, [1, 0])
    if not is_float(left):
        return None

    alpha = attribute(node, "alpha", 1.0)
    if alpha != 1:
        right = edit.op("Mul", right, alpha)
    product = edit.op("MatMul", left, right)

    bias = optional(node, 2)
    if bias is None:
        return product
    beta = attribute(node, "beta", 1.0)
    if beta != 1:
        bias = edit.op("Mul", bias, beta)
    return edit.op("Add", product, bias)
