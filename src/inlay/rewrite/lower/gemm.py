"""Gemm becomes a MatMul and an Add, with alpha and beta folded into its constants."""

import onnx_ir as ir

from inlay.graph.values import attribute, is_float, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    left = operand(node)
    right = operand(node, 1)
    bias = optional(node, 2)
    left = edit.transpose(left, [1, 0]) if attribute(node, "transA", 0) else left
    right = edit.transpose(right, [1, 0]) if attribute(node, "transB", 0) else right
    alpha = attribute(node, "alpha", 1.0)
    beta = attribute(node, "beta", 1.0)
    if not is_float(left):
        return None
    product = edit.op("MatMul", left, right if alpha == 1 else edit.op("Mul", right, alpha))
    return product if bias is None else edit.op("Add", product, bias if beta == 1 else edit.op("Mul", bias, beta))
