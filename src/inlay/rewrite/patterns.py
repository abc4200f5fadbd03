"""Pieces of the patterns that exporters write."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.builder import OPSET
from inlay.graph.values import (
    GIVEN_WEIGHT,
    KEPT,
    attribute,
    both_ways,
    constant,
    dims,
    is_float,
    is_static,
    made_by,
    operand,
    rank,
    reduced_axes,
    scalar,
)
from inlay.rewrite.editor import Editor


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


def mean_of(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """The tensor and the axes, if `value` is its mean over them."""
    node = inner(value, "ReduceMean")
    axes = reduced_axes(node) if node and is_static(operand(node)) and attribute(node, "keepdims", 1) else None
    return (operand(node), axes) if node and axes else None


class SpelledNorm(NamedTuple):
    x: ir.Value
    axes: list[int]
    epsilon: float
    is_centred: bool  # LayerNorm, and not RMSNorm

    @property
    def is_over_last_axes(self) -> bool:
        return self.axes == list(range(self.axes[0], rank(self.x)))

    def fused(self, x: ir.Value, edit: Editor) -> ir.Value | None:
        """One operator for the norm of `x`, whose last axes are the ones to normalize."""
        ones = np.ones(dims(x)[-len(self.axes) :], np.float32)
        options = {"axis": -len(self.axes), "epsilon": self.epsilon}
        if self.is_centred:
            return edit.op("LayerNormalization", x, ones, 0 * ones, **options)
        return edit.op("RMSNormalization", x, ones, **options) if edit.graph.opset_imports[""] >= OPSET else None


def spelled_norm(node: ir.Node) -> SpelledNorm | None:
    """The norm that ends in this node, if it computes x / sqrt(mean(x * x) + epsilon)."""
    quotients = [(operand(node), inner(node.inputs[1], "Sqrt"))] if node.op_type == "Div" else []
    for x, other in both_ways(node if node.op_type == "Mul" else None):
        if inverse := inner(other, "Reciprocal", "Div", "Pow"):
            if inverse.op_type == "Pow":
                quotients.append((x, inverse if is_near(inverse.inputs[1], -0.5) else None))
            elif inverse.op_type == "Reciprocal" or is_near(inverse.inputs[0], 1):
                quotients.append((x, inner(inverse.inputs[-1], "Sqrt")))
    for x, root in quotients:
        variance, epsilon = plus_number(operand(root)) if root else (x, -1)
        mean = mean_of(variance) if epsilon >= 0 and is_float(x) else None
        square = mean and inner(mean[0], "Mul", "Pow")
        is_square = square and (square.inputs[1] is x if square.op_type == "Mul" else is_near(square.inputs[1], 2))
        if mean and square and is_square and operand(square) is x:
            centring = inner(x, "Sub")
            if centring and mean_of(operand(centring, 1)) == (operand(centring), mean[1]):
                return SpelledNorm(operand(centring), mean[1], max(epsilon, 1e-12), is_centred=True)
            return SpelledNorm(x, mean[1], max(epsilon, 1e-12), is_centred=False)
    return None


def along_axis(value: ir.Value | None, shape: tuple[int, ...], axis: int) -> Floats | None:
    """A constant that, broadcast against `shape`, varies along that axis alone: its value at each index."""
    array = free_weight(value)
    if array is None or array.ndim > len(shape) or not np.isfinite(array).all():
        return None
    padded = (1,) * (len(shape) - array.ndim) + array.shape
    fits = array.size == 1 or array.size == padded[axis] == shape[axis]
    return np.broadcast_to(array.ravel(), shape[axis]) if fits else None
