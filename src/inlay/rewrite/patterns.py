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

_LEAST_EPSILON = 1e-12


def inner(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """The node that makes a tensor in the middle of a pattern. Skipping a kept tensor would lose its encoding."""
    if value is None or value.meta.get(KEPT):
        return None
    return made_by(value, *op_types)


def is_near(value: ir.Value | None, number: float) -> bool:
    found = scalar(value)
    return found is not None and math.isclose(found, number, rel_tol=5e-4)


def free_weight(value: ir.Value | None) -> Floats | None:
    """A float constant that a rewrite may change: not one that came quantized."""
    if value is None or not is_float(value) or value.meta.get(GIVEN_WEIGHT):
        return None
    return constant(value)


def operand_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The two operands of an arithmetic node: in both orders for Add and Mul, and as they stand for the others."""
    if node.op_type in ("Add", "Mul"):
        return both_ways(node)
    return [(operand(node), operand(node, 1))]


def plus_number(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` as a tensor plus a number, which may be 0."""
    for tensor, other in both_ways(inner(value, "Add")):
        number = scalar(other)
        if number is not None and dims(tensor) == dims(value):
            return tensor, number
    return value, 0.0


def factors(node: ir.Node, whole: ir.Value | None = None, depth: int = 4) -> tuple[list[ir.Value], float]:
    """A product of tensors and numbers, however it is bracketed: the tensors, and the product of the numbers.

    `whole` is not taken apart, even if it is a product itself.
    """
    left = operand(node)
    right = operand(node, 1)
    if node.op_type == "Mul":
        left_tensors, left_number = factors_of(left, whole, depth - 1)
        right_tensors, right_number = factors_of(right, whole, depth - 1)
        return left_tensors + right_tensors, left_number * right_number
    number = scalar(right)
    if node.op_type == "Div" and number:
        tensors, coefficient = factors_of(left, whole, depth - 1)
        return tensors, coefficient / number
    if node.op_type == "Pow" and number in (2, 3):
        tensors, coefficient = factors_of(left, whole, depth - 1)
        return tensors * int(number), coefficient**number
    return [node.outputs[0]], 1.0


def factors_of(value: ir.Value, whole: ir.Value | None = None, depth: int = 4) -> tuple[list[ir.Value], float]:
    """The same for a tensor, which need not be a product at all."""
    number = scalar(value)
    if number is not None:
        return [], number
    node = inner(value, "Mul", "Div", "Pow")
    if node is None or not depth or value is whole:
        return [value], 1.0
    return factors(node, whole, depth)


def mean_of(value: ir.Value) -> tuple[ir.Value, list[int]] | None:
    """The tensor and the axes, if `value` is its mean over them."""
    node = inner(value, "ReduceMean")
    if node is None or not is_static(operand(node)) or not attribute(node, "keepdims", 1):
        return None
    axes = reduced_axes(node)
    if not axes:
        return None
    return operand(node), axes


class SpelledNorm(NamedTuple):
    """A norm that is written out in plain operators. It is a LayerNorm if it is centred, and else an RMSNorm."""

    x: ir.Value
    axes: list[int]
    epsilon: float
    is_centred: bool

    @property
    def is_over_last_axes(self) -> bool:
        return self.axes == list(range(self.axes[0], rank(self.x)))

    def fused(self, x: ir.Value, edit: Editor) -> ir.Value | None:
        """One operator for the norm of `x`, whose last axes are the ones to normalize. None if the opset has none."""
        axis = -len(self.axes)
        ones = np.ones(dims(x)[axis:], np.float32)
        if self.is_centred:
            return edit.op("LayerNormalization", x, ones, np.zeros_like(ones), axis=axis, epsilon=self.epsilon)
        if edit.graph.opset_imports[""] < OPSET:
            return None
        return edit.op("RMSNormalization", x, ones, axis=axis, epsilon=self.epsilon)


def spelled_norm(node: ir.Node) -> SpelledNorm | None:
    """The norm that ends in this node, if it computes x / sqrt(mean(x * x) + epsilon)."""
    for x, under_the_root in _quotients_by_a_root(node):
        variance, epsilon = plus_number(under_the_root)
        mean = mean_of(variance)
        if mean is None or not epsilon >= 0 or not is_float(x):
            continue
        square, axes = mean
        if not _is_square_of(square, x):
            continue

        epsilon = max(epsilon, _LEAST_EPSILON)
        centring = inner(x, "Sub")
        if centring is not None and mean_of(operand(centring, 1)) == (operand(centring), axes):
            return SpelledNorm(operand(centring), axes, epsilon, is_centred=True)
        return SpelledNorm(x, axes, epsilon, is_centred=False)
    return None


def _quotients_by_a_root(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Each pair of x and y for which the node computes x / sqrt(y)."""
    quotients = []
    if node.op_type == "Div":
        root = inner(node.inputs[1], "Sqrt")
        if root is not None:
            quotients.append((operand(node), operand(root)))
    elif node.op_type == "Mul":
        for x, other in both_ways(node):
            y = _under_inverse_root(other)
            if y is not None:
                quotients.append((x, y))
    return quotients


def _under_inverse_root(value: ir.Value) -> ir.Value | None:
    """The y for which the tensor is 1 / sqrt(y)."""
    inverse = inner(value, "Reciprocal", "Div", "Pow")
    if inverse is None:
        return None
    if inverse.op_type == "Pow":
        if is_near(inverse.inputs[1], -0.5):
            return operand(inverse)
    elif inverse.op_type == "Reciprocal" or is_near(inverse.inputs[0], 1):
        root = inner(inverse.inputs[-1], "Sqrt")
        if root is not None:
            return operand(root)
    return None


def _is_square_of(value: ir.Value, x: ir.Value) -> bool:
    node = inner(value, "Mul", "Pow")
    if node is None or operand(node) is not x:
        return False
    if node.op_type == "Mul":
        return node.inputs[1] is x
    return is_near(node.inputs[1], 2)


def along_axis(value: ir.Value | None, shape: tuple[int, ...], axis: int) -> Floats | None:
    """A constant that, broadcast against `shape`, varies along that axis alone: its value at each index."""
    array = free_weight(value)
    if array is None or array.ndim > len(shape) or not np.isfinite(array).all():
        return None
    aligned_shape = (1,) * (len(shape) - array.ndim) + array.shape
    if array.size == 1 or array.size == aligned_shape[axis] == shape[axis]:
        return np.broadcast_to(array.ravel(), shape[axis])
    return None
