"""Composite reductions become plain sums and maxima."""

import onnx_ir as ir

from inlay.graph.operators import REDUCTIONS
from inlay.graph.values import attribute, axis_of, dims, operand, rank, reduced_axes
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    if node.op_type.startswith("Global"):
        axes: list[int] | None = list(range(2, rank(x)))
    else:
        axes = reduced_axes(node) if node.op_type in REDUCTIONS else [axis_of(node, -1)]
    if not axes:
        return None

    def total(value: ir.Value) -> ir.Value:
        return edit.op("ReduceSum", value, axes)

    def length(p: int) -> ir.Value:
        if p == 1:
            return total(edit.op("Abs", x))
        return (
            edit.op("Sqrt", total(edit.op("Mul", x, x)))
            if p == 2
            else edit.op("Pow", total(edit.op("Pow", edit.op("Abs", x), float(p))), 1 / p)
        )

    match node.op_type:
        case "ReduceL1" | "ReduceL2" | "GlobalLpPool":
            result = length(1 if node.op_type == "ReduceL1" else attribute(node, "p", 2))
        case "LpNormalization":
            result = edit.op("Div", x, edit.op("Max", length(attribute(node, "p", 2)), 1e-12))
        case "ReduceSumSquare":
            result = total(edit.op("Mul", x, x))
        case "ReduceLogSum":
            result = edit.op("Log", total(x))
        case "ReduceLogSumExp" | "LogSoftmax":
            peak = edit.op("ReduceMax", x, axes)
            log_total = edit.op("Add", edit.op("Log", total(edit.op("Exp", edit.op("Sub", x, peak)))), peak)
            result = edit.op("Sub", x, log_total) if node.op_type == "LogSoftmax" else log_total
        case "ReduceProd":
            result = _product(x, axes, edit)
        case "GlobalAveragePool" | "GlobalMaxPool":
            result = edit.op("ReduceMax" if "Max" in node.op_type else "ReduceMean", x, axes)
        case _:
            return None
    return edit.reshape(result, dims(node.outputs[0]))


def _product(value: ir.Value, axes: list[int], edit: Editor) -> ir.Value:
    for axis in axes:
        while (size := dims(value)[axis]) > 1:
            left, right, *odd = edit.split(value, axis, [size // 2] * 2 + [1] * (size % 2))
            value = edit.concat([edit.op("Mul", left, right), *odd], axis)
    return value
