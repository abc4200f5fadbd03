"""Integers that stand for real numbers: real = scale * (integer - zero point)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.values import attribute, axis_of, constant, operands, optional, optional_scalar, scalar

# These are one scale and one zero point for a whole tensor.
Parameters = tuple[np.float32, np.integer[Any]]


def as_unsigned(integers: Array) -> Array:
    """Signed integers, each raised by half of their type's range."""
    if integers.dtype.kind == "u":
        return integers
    limits = np.iinfo(integers.dtype)
    return np.asarray(integers.astype(np.int64) - limits.min, f"uint{limits.bits}")


@dataclass(frozen=True)
class QuantizedWeight:
    integers: Array
    scale: Floats
    zero_point: Array
    # The scale varies along this axis. With None, there is one scale for the whole tensor.
    axis: int | None = None

    @classmethod
    def symmetric(cls, integers: Array, scale: Floats, axis: int | None) -> QuantizedWeight:
        return cls(integers, np.asarray(scale, np.float32), np.zeros(scale.shape, integers.dtype), axis)

    def columns(self, which: range) -> QuantizedWeight:
        """Some columns of a symmetric matrix that has a scale for each."""
        taken = slice(which.start, which.stop)
        return self.symmetric(self.integers[:, taken], self.scale[taken], 1)

    def real(self) -> Floats:
        shape = [1] * self.integers.ndim
        if self.axis is not None:
            shape[self.axis] = -1
        steps = self.integers.astype(np.float32) - self.zero_point.astype(np.float32).reshape(shape)
        return np.asarray(steps * self.scale.reshape(shape), np.float32)

    def unsigned(self) -> QuantizedWeight:
        """The same real numbers, in unsigned integers."""
        return replace(self, integers=as_unsigned(self.integers), zero_point=as_unsigned(self.zero_point))

    def as_symmetric_int8(self) -> QuantizedWeight | None:
        """The same real numbers with zero points of 0, if int8 can hold them so."""
        if self.integers.itemsize > 1:
            return None
        shape = [1] * self.integers.ndim
        if self.axis is not None:
            shape[self.axis] = -1
        steps = self.integers.astype(np.int16) - self.zero_point.astype(np.int16).reshape(shape)
        if steps.min(initial=0) < -128 or steps.max(initial=0) > 127:
            return None
        return self.symmetric(steps.astype(np.int8), self.scale, self.axis)

    def transposed(self, permutation: list[int]) -> QuantizedWeight:
        axis = self.axis
        if axis is not None:
            axis = permutation.index(axis)
        return replace(self, integers=self.integers.transpose(permutation), axis=axis)

    def reshaped(self, shape: tuple[int, ...]) -> QuantizedWeight | None:
        """None if the scale varies along an axis, which the new shape might not keep."""
        if self.axis is not None:
            return None
        return replace(self, integers=self.integers.reshape(shape))


@dataclass(frozen=True)
class Int8Parameters:
    """All that turns a float graph into one with int8 weights."""

    # Each node's activations have 8 or 16 bits, or 32 if they are float.
    bits: Mapping[str, int]
    # Each of the integer widths has its own encodings, by the name of the tensor.
    encodings: Mapping[int, Mapping[str, Parameters]]
    # A layer has its weights and its bias here, by the name of its node.
    layers: Mapping[str, tuple[QuantizedWeight, QuantizedWeight]]
    # A node may read an operand in another encoding than the operand's own. The key is its name and the input's index.
    operands: Mapping[tuple[str, int], Parameters]


def quantized_weight(node: ir.Node) -> QuantizedWeight | None:
    """What a DequantizeLinear node restores, if that is a constant with one scale, or one for each channel."""
    if node.op_type != "DequantizeLinear" or any(value.const_value is None for value in operands(node)):
        return None
    integers = constant(optional(node, 0))
    scale = constant(optional(node, 1))
    zero_point = constant(optional(node, 2))
    if integers is None or scale is None:
        return None
    if integers.dtype.kind not in "iu" or attribute(node, "block_size", 0):
        return None

    if zero_point is None:
        zero_point = np.zeros(scale.shape, integers.dtype)
    if scale.size == 1:
        return QuantizedWeight(integers, scale.astype(np.float32).reshape(()), zero_point.reshape(()))
    return QuantizedWeight(integers, scale.astype(np.float32), zero_point, axis_of(node, 1))


def tensor_parameters(node: ir.Node) -> Parameters | None:
    """The scale and zero point of a Q or DQ node, if it has one constant pair, for 8 or 16 bits."""
    quantized: ir.Value | None
    if node.op_type == "QuantizeLinear":
        quantized = node.outputs[0]
    else:
        quantized = node.inputs[0]
    if quantized is None or quantized.dtype is None:
        return None
    dtype = quantized.dtype
    if not dtype.is_integer() or dtype.bitwidth not in (8, 16):
        return None

    scale = scalar(optional(node, 1))
    zero_point = optional_scalar(node, 2, 0)
    if scale is None or zero_point is None:
        return None
    return np.float32(scale), dtype.numpy().type(zero_point)
