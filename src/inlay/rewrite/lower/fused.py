"""Take apart the operators that ONNX Runtime's optimizer fuses for CPUs and GPUs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, attributes, axis_of, dims, is_used, operand, operands, optional, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    bias = optional(node, 1)
    match node.op_type:
        case "Gelu" | "BiasGelu" | "FastGelu":
            approximate = "tanh" if node.op_type == "FastGelu" else "none"
            return edit.op("Gelu", _sum([x, bias], edit), approximate=approximate)
        case "QuickGelu":
            return edit.op("Mul", x, edit.op("Sigmoid", edit.op("Mul", x, attribute(node, "alpha", 1.702))))
        case "BiasAdd":
            return _sum(operands(node), edit)
        case "BiasSplitGelu":
            left, right = edit.split(_sum([x, bias], edit), 2, [dims(x)[2] // 2] * 2)
            return edit.op("Mul", left, edit.op("Gelu", right))
        case "FusedMatMul":
            return _matmul(node, edit)
        case "FusedConv" | "FusedGemm":
            return _activated(node, edit)
        case "SimplifiedLayerNormalization":
            return None if any(map(is_used, node.outputs[1:])) else _rms_norm(node, x, operand(node, 1), 1e-5, edit)
        case "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization":
            return None if any(map(is_used, node.outputs[1:3])) else _skip_norm(node, edit)
        case "EmbedLayerNormalization":
            return _embed(node, edit)
    return None


def _sum(values: Sequence[ir.Value | None], edit: Editor) -> ir.Value:
    total, *others = (value for value in values if value is not None)
    for value in others:
        total = edit.op("Add", total, value)
    return total


def _matmul(node: ir.Node, edit: Editor) -> ir.Value:
    sides = []
    for value, side in zip(operands(node), "AB", strict=True):
        value = edit.move_axis(value, 0, -2) if attribute(node, f"transBatch{side}", 0) else value
        sides.append(edit.move_axis(value, -1, -2) if attribute(node, f"trans{side}", 0) and rank(value) > 1 else value)
    return edit.op("Mul", edit.op("MatMul", *sides), attribute(node, "alpha", 1.0))


def _activated(node: ir.Node, edit: Editor) -> ir.Value:
    own = {name: value for name, value in attributes(node).items() if not name.startswith("activation")}
    value = _sum([edit.op(node.op_type.removeprefix("Fused"), *node.inputs[:3], **own), optional(node, 3)], edit)
    kind = attribute(node, "activation")
    numbers = attribute(node, "activation_params", ())
    if kind == "Clip":
        return edit.op(kind, value, *numbers)
    named = {name: attribute(node, f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return edit.op(kind, value, **named | dict(zip(named, numbers, strict=False))) if kind else value


def _rms_norm(node: ir.Node, x: ir.Value, scale: ir.Value, epsilon: float, edit: Editor) -> ir.Value:
    """Spelled out, as an older opset has no such operator. It is fused again where there is one."""
    mean = edit.op("ReduceMean", edit.op("Mul", x, x), list(range(axis_of(node, -1), rank(x))))
    root = edit.op("Sqrt", edit.op("Add", mean, attribute(node, "epsilon", epsilon)))
    return edit.op("Mul", edit.op("Div", x, root), scale)


def _skip_norm(node: ir.Node, edit: Editor) -> Replacement:
    is_rms = "Simplified" in node.op_type
    scale = operand(node, 2)
    total = _sum([operand(node), optional(node, 3 if is_rms else 4), operand(node, 1)], edit)
    if is_rms:
        return [_rms_norm(node, total, scale, 1e-12, edit), None, None, total]
    epsilon = attribute(node, "epsilon", 1e-12)
    return [edit.op("LayerNormalization", total, scale, optional(node, 3), epsilon=epsilon), None, None, total]


def _embed(node: ir.Node, edit: Editor) -> Replacement:
    ids, segments, words, positions, segment_table, scale, bias, mask, places = (optional(node, i) for i in range(9))
    batch, length = dims(operand(node))
    rows = [edit.op("Gather", words, ids), edit.op("Gather", positions, places or np.arange(length))]
    total = _sum([*rows, segments and edit.op("Gather", segment_table, segments)], edit)
    normed = edit.op("LayerNormalization", total, scale, bias, epsilon=attribute(node, "epsilon", 1e-12))
    lengths = edit.op("ReduceSum", mask, [1], keepdims=0) if mask else edit.constant(np.zeros(batch, np.int32))
    return [normed, lengths, total]
