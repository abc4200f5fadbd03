"""An int8 TFLite file in the making. Each tensor keeps the order that it was made in, until a reader needs another."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.layout import Order, held_shape, moves_data
from inlay.graph.quantized import Int8Parameters, Parameters, QuantizedWeight
from inlay.graph.values import constant, dims, is_float, name_of
from inlay.tflite.flatbuffer import Operator, Tensor
from inlay.tflite.vocabulary import INT8_VERSIONS


def parameters_of(tensor: Tensor) -> Parameters | None:
    if tensor.scale is None or tensor.zero_point is None:
        return None
    return np.float32(tensor.scale.item()), np.int8(tensor.zero_point.item())


class Writer:
    def __init__(self, graph: ir.Graph, quantization: Int8Parameters) -> None:
        self.quantization = quantization
        self.node = graph[0]
        self.operators: dict[Operator, ir.Node] = {}
        self.held: dict[ir.Value, tuple[Tensor, Order]] = {}
        self.shuffles: dict[ir.Value, Array] = {}  # for a row that was flattened as it lay: where each element is from
        self._taken = dict.fromkeys(map(name_of, (*graph.inputs, *(v for node in graph for v in node.outputs))), 1)
        self._derived: dict[tuple[object, ...], Tensor] = {}

    def encoding(self, value: ir.Value) -> Parameters | None:
        """The tensor's scale and zero point, or None for indices."""
        return self.quantization.encodings[name_of(value)] if is_float(value) else None

    def tensor(self, shape: Sequence[int], encoding: Parameters | None, label: str = "out") -> Tensor:
        """A new tensor. A scalar gets one axis, as Vela leaves a tensor with none to the CPU."""
        shape = shape or (1,)
        name = wanted = f"{self.node.name}/{label}"
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        if encoding is None:
            return Tensor(name, "int32", tuple(shape))
        return Tensor(name, "int8", tuple(shape), None, np.array([encoding[0]]), np.array([encoding[1]]))

    def integers(self, numbers: Any) -> Tensor:
        tensor = self.tensor(np.shape(numbers), None, "setting")
        tensor.data = np.array(numbers, np.int32)
        tensor.shape = np.shape(numbers)
        return tensor

    def rounded(self, array: Floats, encoding: Parameters) -> Tensor:
        tensor = self.tensor(array.shape, encoding, "constant")
        tensor.data = np.asarray(np.clip(np.rint(array / encoding[0]) + int(encoding[1]), -128, 127), np.int8).reshape(
            tensor.shape
        )
        return tensor

    def weight(self, weight: QuantizedWeight, label: str) -> Tensor:
        name = self.tensor((), None, label).name
        data = weight.integers
        return Tensor(name, data.dtype.name, data.shape, data, weight.scale, weight.zero_point, weight.axis or 0)

    def op(self, code: str, inputs: Sequence[Tensor | None], result: Tensor, kind: str = "", **options: Any) -> Tensor:
        """Add an operator. `kind` is the name of its table of options, less "Options"."""
        self.multi_op(code, inputs, [result], kind, **options)
        return result

    def multi_op(
        self, code: str, inputs: Sequence[Tensor | None], results: list[Tensor], kind: str = "", **options: Any
    ) -> None:
        operator = Operator(
            code, list(inputs), results, f"{kind}Options" if kind else None, options, INT8_VERSIONS.get(code, 2)
        )
        self.operators[operator] = self.node

    def like(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        return self.tensor(shape, parameters_of(source))

    def read(self, value: ir.Value, order: Order, encoding: Parameters | None = None) -> Tensor:
        """The tensor with its axes in `order`, and in its own encoding unless another is given."""
        if (array := constant(value)) is not None:
            encoding = encoding or self.encoding(value)
            return self.rounded(array.transpose(order), encoding) if encoding else self.integers(array.transpose(order))
        tensor, lying = self.held[value]
        if moves_data(dims(value), lying, order):
            if (tensor, lying, order) not in self._derived:
                source = self.reshaped(tensor, held_shape(value, lying))
                inputs = source, self.integers(list(map(lying.index, order)))
                result = self.op("TRANSPOSE", inputs, self.like(tensor, held_shape(value, order)), "Transpose")
                self._derived[tensor, lying, order] = result
            tensor = self._derived[tensor, lying, order]
        return self.encoded(self.reshaped(tensor, held_shape(value, order)), encoding)

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor in another shape. A reshape of a reshape goes back to the first one's input."""
        shape = tuple(shape) or (1,)
        assert math.prod(shape) == math.prod(tensor.shape)
        tensor = self._derived.get((tensor, "source"), tensor)
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            result = self.like(tensor, shape)
            result.data = tensor.data.reshape(shape)
            return result
        if (tensor, shape) not in self._derived:
            result = self.copied(tensor, shape)
            self._derived[tensor, shape] = result
            self._derived[result, "source"] = tensor
        return self._derived[tensor, shape]

    def copied(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        return self.op(
            "RESHAPE", (tensor, self.integers(shape)), self.like(tensor, shape), "Reshape", newShape=list(shape)
        )

    def encoded(self, tensor: Tensor, encoding: Parameters | None) -> Tensor:
        if encoding in (None, parameters_of(tensor)):
            return tensor
        return self.op("QUANTIZE", [tensor], self.tensor(tensor.shape, encoding), "Quantize")

    def define(self, value: ir.Value, tensor: Tensor, order: Order) -> None:
        """The tensor holds the value's elements in that order, whatever its shape."""
        self.held[value] = self.encoded(tensor, self.encoding(value)), order
