"""Fold a constant scale or shift into the convolution, product or norm before it."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import (
    attribute,
    attributes,
    constant,
    dims,
    has_used_outputs,
    is_float,
    operand,
    optional,
    privately_made_by,
    rank,
)
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import along_axis, free_weight, operand_orders

_AFFINE = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization", "RMSNormalization")


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    for x, other in operand_orders(node):
        layer = privately_made_by(x, *_AFFINE)
        if layer is None or has_used_outputs(layer, 1):
            continue
        if not is_float(x) or not rank(x) or dims(x) != dims(node.outputs[0]):
            continue
        channel_axis = 1 if layer.op_type.startswith("Conv") else -1
        numbers = along_axis(other, dims(x), channel_axis)
        if numbers is None:
            continue

        if node.op_type == "Add":
            return _shift(layer, numbers, edit)
        if node.op_type == "Sub":
            return _shift(layer, -numbers, edit)
        if node.op_type == "Mul":
            return _scale(layer, numbers, edit)
        if node.op_type == "Div" and numbers.all():
            return _scale(layer, 1 / numbers, edit)
    return None


def _scale(layer: ir.Node, factors: Floats, edit: Editor) -> ir.Value | None:
    """The layer, with each of its output channels multiplied by a factor."""
    weight = free_weight(layer.inputs[1])
    if weight is None or (layer.op_type == "MatMul" and weight.ndim < 2):
        return None
    bias = free_weight(optional(layer, 2))
    if bias is None and optional(layer, 2) is not None:
        return None

    if layer.op_type == "ConvTranspose":
        groups = attribute(layer, "group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        scaled = (grouped * factors.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    elif layer.op_type == "Conv" or attribute(layer, "transB", 0):
        along_first_axis = [-1] + [1] * (weight.ndim - 1)
        scaled = weight * factors.reshape(along_first_axis)
    else:
        scaled = weight * factors

    constants = [scaled]
    if bias is not None:
        constants.append(bias * factors)
    return edit.op(layer.op_type, operand(layer), *constants, **attributes(layer))


def _shift(layer: ir.Node, offsets: Floats, edit: Editor) -> ir.Value | None:
    """The layer, with an offset added to each of its output channels."""
    x = operand(layer)
    weight = operand(layer, 1)
    bias: Floats | None = np.zeros((), np.float32)
    if optional(layer, 2) is not None:
        bias = free_weight(operand(layer, 2))
    if bias is None or constant(weight) is None or attribute(layer, "beta", 1) != 1:
        return None

    # A MatMul has no bias, but a Gemm on its rows has one.
    if layer.op_type == "MatMul" and rank(weight) == 2:
        rows = edit.reshape(x, [math.prod(dims(x)[:-1]), dims(x)[-1]])
        shifted = edit.op("Gemm", rows, weight, np.array(offsets))
        return edit.reshape(shifted, dims(layer.outputs[0]))
    if layer.op_type in ("MatMul", "RMSNormalization"):
        return None

    bias = bias + offsets
    if layer.op_type == "LayerNormalization":
        # Its bias gets the full shape of its scale.
        bias = bias + np.zeros(dims(weight), np.float32)
    return edit.op(layer.op_type, x, weight, bias, **attributes(layer))
