"""Take apart the operators that ONNX Runtime's optimizer fuses for CPUs and GPUs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.values import (
    attribute,
    attributes,
    axis_of,
    dims,
    has_used_outputs,
    is_used,
    operand,
    operands,
    optional,
    rank,
)
from inlay.rewrite.editor import Editor, Operand, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    bias = optional(node, 1)
    match node.op_type:
        case "Gelu" | "BiasGelu":
            return edit.op("Gelu", _sum([x, bias], edit), approximate="none")
        case "FastGelu":
            return edit.op("Gelu", _sum([x, bias], edit), approximate="tanh")
        case "QuickGelu":
            scaled = edit.op("Mul", x, attribute(node, "alpha", 1.702))
            return edit.op("Mul", x, edit.op("Sigmoid", scaled))
        case "BiasAdd":
            return _sum(operands(node), edit)
        case "BiasSplitGelu":
            half = dims(x)[2] // 2
            left, right = edit.split(_sum([x, bias], edit), 2, [half, half])
            return edit.op("Mul", left, edit.op("Gelu", right))
        case "FusedMatMul" | "TransposeMatMul":
            return _matmul(node, edit)
        case "FusedConv" | "FusedGemm":
            return _layer_with_activation(node, edit)
        case "SimplifiedLayerNormalization":
            if has_used_outputs(node, 1):
                return None
            return _rms_norm(node, x, operand(node, 1), 1e-5, edit)
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            return _skip_norm(node, edit)
        case "EmbedLayerNormalization":
            return _embedding(node, edit)
        case "ExpandDims":
            return edit.reshape(x, dims(node.outputs[0]))
        case "GridSample":
            mode = attribute(node, "mode", "bilinear").removeprefix("bi")
            return edit.op("GridSample", *node.inputs, **attributes(node) | {"mode": mode})
    return None


def _sum(values: Sequence[ir.Value | None], edit: Editor) -> ir.Value:
    """The sum of those of the values that are given."""
    given = [value for value in values if value is not None]
    total = given[0]
    for value in given[1:]:
        total = edit.op("Add", total, value)
    return total


def _matmul(node: ir.Node, edit: Editor) -> ir.Value:
    sides = []
    for value, side in zip(operands(node), "AB", strict=True):
        if attribute(node, f"transBatch{side}", 0):
            value = edit.move_axis(value, 0, -2)
        if attribute(node, f"trans{side}", 0) and rank(value) > 1:
            value = edit.move_axis(value, -1, -2)
        sides.append(value)
    product = edit.op("MatMul", *sides)
    return edit.op("Mul", product, attribute(node, "alpha", 1.0))


def _layer_with_activation(node: ir.Node, edit: Editor) -> ir.Value:
    options = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    layer = edit.op(node.op_type.removeprefix("Fused"), *node.inputs[:3], **options)
    residual = optional(node, 3)
    value = _sum([layer, residual], edit)

    activation = attribute(node, "activation")
    if not activation:
        return value
    listed = attribute(node, "activation_params", ())
    if activation == "Clip":
        return edit.op("Clip", value, *listed)
    # A FusedConv has its activation's numbers in a list, and a FusedGemm has an attribute for each.
    numbers = {}
    for index, name in enumerate(("alpha", "beta", "gamma")):
        if index < len(listed):
            numbers[name] = listed[index]
        else:
            numbers[name] = attribute(node, f"activation_{name}")
    return edit.op(activation, value, **numbers)


def _rms_norm(node: ir.Node, x: ir.Value, scale: ir.Value, default_epsilon: float, edit: Editor) -> ir.Value:
    """An RMSNorm in plain operators, as an older opset has none for it. It is fused again where there is one."""
    axes = list(range(axis_of(node, -1), rank(x)))
    mean_square = edit.op("ReduceMean", edit.op("Mul", x, x), axes)
    root = edit.op("Sqrt", edit.op("Add", mean_square, attribute(node, "epsilon", default_epsilon)))
    return edit.op("Mul", edit.op("Div", x, root), scale)


def _skip_norm(node: ir.Node, edit: Editor) -> Replacement:
    """The outputs are the norm, the mean and the inverse deviation, which are not made, and the sum before the norm."""
    if any(map(is_used, node.outputs[1:3])):
        return None
    x = operand(node)
    skip = operand(node, 1)
    scale = operand(node, 2)
    if node.op_type == "SkipSimplifiedLayerNormalization":
        bias = optional(node, 3)
        total = _sum([x, bias, skip], edit)
        normed = _rms_norm(node, total, scale, 1e-12, edit)
    else:
        shift = optional(node, 3)
        bias = optional(node, 4)
        total = _sum([x, bias, skip], edit)
        normed = edit.op("LayerNormalization", total, scale, shift, epsilon=attribute(node, "epsilon", 1e-12))
    return [normed, None, None, total]


def _embedding(node: ir.Node, edit: Editor) -> Replacement:
    token_ids = operand(node, 0)
    segment_ids = optional(node, 1)
    token_table = optional(node, 2)
    position_table = optional(node, 3)
    segment_table = optional(node, 4)
    scale = optional(node, 5)
    bias = optional(node, 6)
    mask = optional(node, 7)
    position_ids: Operand = optional(node, 8)
    batch, length = dims(token_ids)
    if position_ids is None:
        position_ids = np.arange(length)

    embeddings = [edit.op("Gather", token_table, token_ids), edit.op("Gather", position_table, position_ids)]
    if segment_ids is not None:
        embeddings.append(edit.op("Gather", segment_table, segment_ids))
    total = _sum(embeddings, edit)
    normed = edit.op("LayerNormalization", total, scale, bias, epsilon=attribute(node, "epsilon", 1e-12))

    if mask is None:
        lengths = edit.constant(np.zeros(batch, np.int32))
    else:
        lengths = edit.op("ReduceSum", mask, [1], keepdims=0)
    return [normed, lengths, total]
