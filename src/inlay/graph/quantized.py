"""Integers that stand for real numbers: real = scale * (integer - zero point)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.values import attribute, axis_of, constant, optional, scalar

Parameters = tuple[np.float32, np.integer[Any]]  # one scale and one zero point for a whole tensor


@dataclass(frozen=True)
class QuantizedWeight:
    integers: Array
    scale: Floats
    zero_point: Array
    axis: int | None = None  # along which the scale varies

    @classmethod
    def symmetric(cls, integers: Array, scale: Floats, axis: int | None) -> QuantizedWeight:
        return cls(integers, np.asarray(scale, np.float32), np.zeros(scale.shape, integers.dtype), axis)

    def columns(self, which: range) -> QuantizedWeight:
        """Some columns of a symmetric matrix that has a scale for each."""
        return self.symmetric(self.integers[:, which.start : which.stop], self.scale[which.start : which.stop], 1)

    def real(self) -> Floats:
        shape = [-1 if axis == self.axis else 1 for axis in range(self.integers.ndim)]
        steps = self.integers.astype(np.float32) - self.zero_point.astype(np.float32).reshape(shape)
        return np.asarray(steps * self.scale.reshape(shape), np.float32)

    def transposed(self, permutation: list[int]) -> QuantizedWeight:
        axis = None if self.axis is None else permutation.index(self.axis)
        return replace(self, integers=self.integers.transpose(permutation), axis=axis)

    def reshaped(self, shape: tuple[int, ...]) -> QuantizedWeight | None:
        return replace(self, integers=self.integers.reshape(shape)) if self.axis is None else None


@dataclass(frozen=True)
class Int8Parameters:
    """All that turns a float graph into one with int8 weights."""

    bits: Mapping[str, int]  # of each node's activations: 8, 16, or 32 for float
    encodings: Mapping[int, Mapping[str, Parameters]]  # at each of the integer widths, by tensor
    layers: Mapping[str, tuple[QuantizedWeight, QuantizedWeight]]  # weights and bias, by node
    operands: Mapping[tuple[str, int], Parameters]  # where a node reads an operand in another encoding than its own


def quantized_weight(node: ir.Node) -> QuantizedWeight | None:
    """What a DequantizeLinear node restores, if that is a constant with one scale, or one a channel."""
    if node.op_type != "DequantizeLinear" or any(value and value.const_value is None for value in node.inputs):
        return None
    integers, scale, zero_point = (constant(optional(node, index)) for index in range(3))
    if integers is None or scale is None or integers.dtype.kind not in "iu" or attribute(node, "block_size", 0):
        return None
    zero_point = np.zeros(scale.shape, integers.dtype) if zero_point is None else zero_point
    if scale.size == 1:
        return QuantizedWeight(integers, scale.astype(np.float32).reshape(()), zero_point.reshape(()))
    return QuantizedWeight(integers, scale.astype(np.float32), zero_point, axis_of(node, 1))


def tensor_parameters(node: ir.Node) -> Parameters | None:
    """The scale and zero point of a Q or DQ node, if it has one constant pair, for 8 or 16 bits."""
    quantized = node.outputs[0] if node.op_type == "QuantizeLinear" else node.inputs[0]
    scale = scalar(optional(node, 1))
    dtype = quantized and quantized.dtype
    zero_point = 0 if optional(node, 2) is None else scalar(optional(node, 2))
    if scale is None or zero_point is None or not dtype or not dtype.is_integer() or dtype.bitwidth not in (8, 16):
        return None
    return np.float32(scale), dtype.numpy().type(zero_point)
