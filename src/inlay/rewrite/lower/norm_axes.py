"""A norm over several axes, or over groups of channels, becomes one over a last axis, then a scale and a shift."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, axis_of, dims, is_used, operand, operands, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    scale = operand(node, 1)
    bias = optional(node, 2)
    if any(map(is_used, node.outputs[1:])):
        return None
    shape = dims(x)
    kind = "RMSNormalization" if node.op_type == "RMSNormalization" else "LayerNormalization"
    if node.op_type == kind:
        width = math.prod(shape[axis_of(node, -1) :])
    else:
        width = math.prod(shape[1:]) // attribute(node, "num_groups", shape[1])
        scale, bias = (edit.reshape(each, [shape[1]] + [1] * (len(shape) - 2)) for each in operands(node)[1:])
    rows = edit.reshape(x, [1, math.prod(shape) // width, width])
    ones = np.ones(width, np.float32)
    neutral = [ones] if kind == "RMSNormalization" else [ones, 0 * ones]
    normed = edit.op(kind, rows, *neutral, epsilon=attribute(node, "epsilon", 1e-5))
    scaled = edit.op("Mul", edit.reshape(normed, shape), scale)
    return scaled if bias is None else edit.op("Add", scaled, bias)
