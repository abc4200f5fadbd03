"""The QOperator form, in which each operator reads and gives integers, becomes QDQ pairs around a float operator."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, attributes, constant, operand, optional, rank
from inlay.rewrite.editor import Editor, Replacement, Rewrite


def _real(node: ir.Node, index: int, edit: Editor, axis: int | None = None) -> ir.Value:
    """An operand in real numbers. Its scale and its zero point are the two inputs after it."""
    return edit.op("DequantizeLinear", operand(node, index), *node.inputs[index + 1 : index + 3], axis=axis)


def _integers(result: ir.Value, node: ir.Node, index: int, edit: Editor) -> ir.Value:
    """The result, rounded to the scale that is the node's input at `index`, and the zero point after that."""
    zero_point = optional(node, index + 1)
    if zero_point is None:
        return edit.op("QuantizeLinear", result, operand(node, index), output_dtype=node.outputs[0].dtype)
    return edit.op("QuantizeLinear", result, operand(node, index), zero_point)


def _real_bias(node: ir.Node, index: int, edit: Editor, gain: float = 1.0) -> ir.Value | None:
    """A layer's bias counts in steps of its input's scale times its weights'."""
    bias = optional(node, index)
    if bias is None:
        return None
    step = edit.op("Mul", edit.op("Mul", operand(node, 1), operand(node, 4)), gain)
    return edit.op("DequantizeLinear", bias, step, axis=-1)


def _channels_first(x: ir.Value, node: ir.Node, edit: Editor) -> ir.Value:
    if not attribute(node, "channels_last", 0):
        return x
    return edit.op("Transpose", x, perm=[0, rank(x) - 1, *range(1, rank(x) - 1)])


def _in_given_layout(result: ir.Value, node: ir.Node, edit: Editor) -> ir.Value:
    if not attribute(node, "channels_last", 0):
        return result
    return edit.op("Transpose", result, perm=[0, *range(2, rank(result)), 1])


def _unary(node: ir.Node, edit: Editor) -> Replacement:
    x = _channels_first(_real(node, 0, edit), node, edit)
    options = attributes(node) | {"channels_last": None}
    result = edit.op(node.op_type.removeprefix("QLinear"), x, **options)
    return _integers(_in_given_layout(result, node, edit), node, 3, edit)


def _binary(node: ir.Node, edit: Editor) -> Replacement:
    # A matrix product may have a scale for each row of its left side, and for each column of its right side.
    left = _real(node, 0, edit, axis=-2)
    right = _real(node, 3, edit, axis=-1)
    for scale in (operand(node, 1), operand(node, 4)):
        if scale.shape is None or rank(scale) > 1:
            return None
    return _integers(edit.op(node.op_type.removeprefix("QLinear"), left, right), node, 6, edit)


def _convolution(node: ir.Node, edit: Editor) -> Replacement:
    x = _channels_first(_real(node, 0, edit), node, edit)
    options = attributes(node) | {"channels_last": None}
    result = edit.op("Conv", x, _real(node, 3, edit, axis=0), _real_bias(node, 8, edit), **options)
    return _integers(_in_given_layout(result, node, edit), node, 6, edit)


def _gemm(node: ir.Node, edit: Editor) -> Replacement:
    output_axis = 0 if attribute(node, "transB", 0) else 1
    bias = _real_bias(node, 6, edit, attribute(node, "alpha", 1.0))
    result = edit.op("Gemm", _real(node, 0, edit), _real(node, 3, edit, output_axis), bias, **attributes(node))
    if optional(node, 7) is None:
        return result
    return _integers(result, node, 7, edit)


def _softmax(node: ir.Node, edit: Editor) -> Replacement:
    x = _real(node, 0, edit)
    axis = attribute(node, "axis", -1)
    if attribute(node, "opset", 13) >= 13 or axis == -1:
        return _integers(edit.op("Softmax", x, axis=axis), node, 3, edit)
    # Before opset 13, it worked on all the axes from `axis` on, as if those were one.
    rows = edit.op("Softmax", edit.op("Flatten", x, axis=axis), axis=-1)
    return _integers(edit.op("Reshape", rows, edit.op("Shape", x)), node, 3, edit)


def _concat(node: ir.Node, edit: Editor) -> Replacement:
    parts = [_real(node, index, edit) for index in range(2, len(node.inputs), 3)]
    return _integers(edit.op("Concat", *parts, axis=attribute(node, "axis")), node, 0, edit)


def _where(node: ir.Node, edit: Editor) -> Replacement:
    return _integers(edit.op("Where", operand(node), _real(node, 1, edit), _real(node, 4, edit)), node, 7, edit)


def _embedding(node: ir.Node, edit: Editor) -> Replacement:
    """Three tables and the norm's two vectors are inputs 2 to 6. Their scales start at 8, the zero points at 13."""
    weights: list[ir.Value | None] = []
    for index in range(2, 7):
        integers = optional(node, index)
        if integers is None:
            weights.append(None)
        else:
            weights.append(edit.op("DequantizeLinear", integers, node.inputs[index + 6], optional(node, index + 11)))
    inputs = [*node.inputs[:2], *weights, optional(node, 7)]
    return edit.contrib_op("EmbedLayerNormalization", len(node.outputs), *inputs, **attributes(node))


def _table_lookup(node: ir.Node, edit: Editor) -> Replacement:
    """The rows of a quantized table that are dequantized once they are looked up."""
    lookup = operand(node).producer()
    scale = constant(optional(node, 1))
    if lookup is None or lookup.op_type != "Gather" or operand(lookup).const_value is None:
        return None
    if scale is None or np.size(scale) != 1:
        return None
    table = edit.op("DequantizeLinear", operand(lookup), *node.inputs[1:])
    return edit.op("Gather", table, operand(lookup, 1), **attributes(lookup))


REWRITES: dict[str, Rewrite] = {
    "DequantizeLinear": _table_lookup,
    "QEmbedLayerNormalization": _embedding,
    "QGemm": _gemm,
    "QLinearAdd": _binary,
    "QLinearAveragePool": _unary,
    "QLinearConcat": _concat,
    "QLinearConv": _convolution,
    "QLinearGlobalAveragePool": _unary,
    "QLinearLeakyRelu": _unary,
    "QLinearMatMul": _binary,
    "QLinearMul": _binary,
    "QLinearSigmoid": _unary,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
