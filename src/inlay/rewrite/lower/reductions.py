"""Composite reductions become plain sums and maxima."""

import onnx_ir as ir

from inlay.graph.operators import REDUCTIONS
from inlay.graph.values import attribute, axis_of, dims, operand, rank, reduced_axes
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    axes = _axes(node)
    if not axes:
        return None

    match node.op_type:
        case "ReduceL1":
            result = _p_norm(x, axes, 1, edit)
        case "ReduceL2" | "GlobalLpPool":
            result = _p_norm(x, axes, attribute(node, "p", 2), edit)
        case "LpNormalization":
            norm = _p_norm(x, axes, attribute(node, "p", 2), edit)
            result = edit.op("Div", x, edit.op("Max", norm, 1e-12))
        case "ReduceSumSquare":
            result = edit.op("ReduceSum", edit.op("Mul", x, x), axes)
        case "ReduceLogSum":
            result = edit.op("Log", edit.op("ReduceSum", x, axes))
        case "ReduceLogSumExp":
            result = _log_sum_exp(x, axes, edit)
        case "LogSoftmax":
            result = edit.op("Sub", x, _log_sum_exp(x, axes, edit))
        case "ReduceProd":
            result = _product(x, axes, edit)
        case "GlobalAveragePool":
            result = edit.op("ReduceMean", x, axes)
        case "GlobalMaxPool":
            result = edit.op("ReduceMax", x, axes)
        case _:
            return None
    return edit.reshape(result, dims(node.outputs[0]))


def _axes(node: ir.Node) -> list[int] | None:
    if node.op_type.startswith("Global"):
        return list(range(2, rank(operand(node))))
    if node.op_type in REDUCTIONS:
        return reduced_axes(node)
    return [axis_of(node, -1)]


def _p_norm(x: ir.Value, axes: list[int], p: int, edit: Editor) -> ir.Value:
    if p == 1:
        return edit.op("ReduceSum", edit.op("Abs", x), axes)
    if p == 2:
        squares = edit.op("Mul", x, x)
        return edit.op("Sqrt", edit.op("ReduceSum", squares, axes))
    powers = edit.op("Pow", edit.op("Abs", x), float(p))
    return edit.op("Pow", edit.op("ReduceSum", powers, axes), 1 / p)


def _log_sum_exp(x: ir.Value, axes: list[int], edit: Editor) -> ir.Value:
    """The largest value is taken out first, so that no exponential overflows."""
    peak = edit.op("ReduceMax", x, axes)
    exponentials = edit.op("Exp", edit.op("Sub", x, peak))
    total = edit.op("ReduceSum", exponentials, axes)
    return edit.op("Add", edit.op("Log", total), peak)


def _product(value: ir.Value, axes: list[int], edit: Editor) -> ir.Value:
    """Multiply the two halves of each axis, again and again. An odd element is carried over to the next round."""
    for axis in axes:
        while dims(value)[axis] > 1:
            half, is_odd = divmod(dims(value)[axis], 2)
            sizes = [half, half]
            if is_odd:
                sizes.append(1)
            left, right, *leftover = edit.split(value, axis, sizes)
            value = edit.concat([edit.op("Mul", left, right), *leftover], axis)
    return value
