"""Pieces of the patterns that exporters write."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.values import (
    GIVEN_WEIGHT,
    KEPT,
    attribute,
    both_ways,
    constant,
    dims,
    is_float,
    made_by,
    operand,
    rank,
    reduced_axes,
    scalar,
)


def inner(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a tensor in the middle of a pattern. Skipping a kept tensor would lose its encoding."""
    return None if value is None or value.meta.get(KEPT) else made_by(value, *op_types)


def is_near(value: ir.Value | None, number: float) -> bool:
    found = scalar(value)
    return found is not None and math.isclose(found, number, rel_tol=5e-4)


def free_weight(value: ir.Value | None) -> Floats | None:
    """A float constant that a rewrite may change: not one that came quantized."""
    return constant(value) if value is not None and is_float(value) and not value.meta.get(GIVEN_WEIGHT) else None


def plus_number(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as a tensor plus a number, which may be 0."""
    for tensor, other in both_ways(inner(value, "Add")):
        if (number := scalar(other)) is not None and dims(tensor) == dims(value):
            return tensor, number
    return value, 0.0


def factors(node: ir.Node, whole: ir.Value | None = None, depth: int = 4) -> tuple[list[ir.Value], float]:
    """A product of tensors and numbers, however it is bracketed: the tensors, and the product of the numbers.

    `whole` is not taken apart, even if it is a product itself.
    """
    left, right = operand(node), operand(node, 1)
    if node.op_type == "Mul":
        (first, a) = factors_of(left, whole, depth - 1)
        (second, b) = factors_of(right, whole, depth - 1)
        return first + second, a * b
    number = scalar(right)
    if node.op_type == "Div" and number:
        tensors, times = factors_of(left, whole, depth - 1)
        return tensors, times / number
    if node.op_type == "Pow" and number in (2, 3):
        tensors, times = factors_of(left, whole, depth - 1)
        return tensors * int(number), times**number
    return [node.outputs[0]], 1.0


def factors_of(value: ir.Value, whole: ir.Value | None = None, depth: int = 4) -> tuple[list[ir.Value], float]:
    if (number := scalar(value)) is not None:
        return [], number
    node = inner(value, "Mul", "Div", "Pow")
    return factors(node, whole, depth) if node and depth and value is not whole else ([value], 1.0)


def trailing_mean(value: ir.Value) -> tuple[ir.Value, int] | None:
    """The tensor, and the first axis, if `value` is its mean over its last axes."""
    node = inner(value, "ReduceMean")
    axes = reduced_axes(node) if node and attribute(node, "keepdims", 1) else None
    if not node or not axes or axes != list(range(axes[0], rank(operand(node)))):
        return None
    return operand(node), axes[0]


def divided_by_root_mean_square(node: ir.Node) -> tuple[ir.Value, int, float] | None:
    """x, the first axis and epsilon, if the node computes x / sqrt(mean(x * x) + epsilon)."""
    quotients = [(operand(node), inner(node.inputs[1], "Sqrt"))] if node.op_type == "Div" else []
    for x, other in both_ways(node if node.op_type == "Mul" else None):
        if inverse := inner(other, "Reciprocal", "Div", "Pow"):
            if inverse.op_type == "Pow":
                quotients.append((x, inverse if is_near(inverse.inputs[1], -0.5) else None))
            elif inverse.op_type == "Reciprocal" or is_near(inverse.inputs[0], 1):
                quotients.append((x, inner(inverse.inputs[-1], "Sqrt")))
    for x, root in quotients:
        variance, epsilon = plus_number(operand(root)) if root else (x, -1)
        mean = trailing_mean(variance) if epsilon >= 0 and is_float(x) else None
        square = mean and inner(mean[0], "Mul", "Pow")
        is_square = square and (square.inputs[1] is x if square.op_type == "Mul" else is_near(square.inputs[1], 2))
        if mean and square and is_square and operand(square) is x:
            return x, mean[1], max(epsilon, 1e-12)
    return None


def along_axis(value: ir.Value | None, shape: tuple[int, ...], axis: int) -> Floats | None:
    """A constant that, broadcast against `shape`, varies along that axis alone: its value at each index."""
    array = free_weight(value)
    if array is None or array.ndim > len(shape) or not np.isfinite(array).all():
        return None
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    fits = array.size == 1 or array.size == padded[axis] == shape[axis]
    return np.broadcast_to(array.ravel(), shape[axis]) if fits else None
