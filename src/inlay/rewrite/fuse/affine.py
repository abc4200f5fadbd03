"""Fold a constant scale or shift into the convolution, product or norm before it."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import (
    attribute,
    attributes,
    both_ways,
    constant,
    dims,
    is_float,
    is_used,
    operand,
    optional,
    privately_made_by,
    rank,
)
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import along_axis, free_weight

_AFFINE = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LayerNormalization", "RMSNormalization")


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Add", "Sub", "Mul", "Div"):
        return None
    for x, other in both_ways(node)[: 2 if node.op_type in ("Add", "Mul") else 1]:
        source = privately_made_by(x, *_AFFINE)
        if source is None or not is_float(x) or not rank(x) or dims(x) != dims(node.outputs[0]):
            continue
        axis = 1 if source.op_type.startswith("Conv") else -1
        numbers = along_axis(other, dims(x), axis)
        if numbers is None or (node.op_type == "Div" and not numbers.all()) or any(map(is_used, source.outputs[1:])):
            continue
        if node.op_type in ("Mul", "Div"):
            return _scale(source, numbers if node.op_type == "Mul" else 1 / numbers, edit)
        return _shift(source, numbers if node.op_type == "Add" else -numbers, edit)
    return None


def _scale(source: ir.Node, numbers: Floats, edit: Editor) -> ir.Value | None:
    weight = free_weight(source.inputs[1])
    bias = free_weight(optional(source, 2))
    if weight is None or (bias is None and optional(source, 2)) or (source.op_type == "MatMul" and weight.ndim < 2):
        return None
    if source.op_type == "ConvTranspose":
        groups = attribute(source, "group", 1)
        grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        scaled = (grouped * numbers.reshape(groups, 1, -1, 1)).reshape(weight.shape)
    elif source.op_type == "Conv" or attribute(source, "transB", 0):
        scaled = weight * numbers.reshape(-1, *[1] * (weight.ndim - 1))
    else:
        scaled = weight * numbers
    return edit.op(
        source.op_type, operand(source), scaled, *([] if bias is None else [bias * numbers]), **attributes(source)
    )


def _shift(source: ir.Node, numbers: Floats, edit: Editor) -> ir.Value | None:
    x = operand(source)
    weight = operand(source, 1)
    bias = optional(source, 2)
    earlier = np.zeros((), np.float32) if bias is None else free_weight(bias)
    if earlier is None or constant(weight) is None or attribute(source, "beta", 1) != 1:
        return None
    if source.op_type == "MatMul" and rank(weight) == 2:
        rows = edit.reshape(x, [math.prod(dims(x)[:-1]), dims(x)[-1]])
        return edit.reshape(edit.op("Gemm", rows, weight, np.array(numbers)), dims(source.outputs[0]))
    if source.op_type in ("MatMul", "RMSNormalization"):
        return None
    total = earlier + numbers
    if source.op_type == "LayerNormalization":
        total = total + np.zeros(dims(weight), np.float32)
    return edit.op(source.op_type, x, weight, total, **attributes(source))
