"""A quantized TFLite file in the making.

Each tensor keeps the order of axes and the width that it was made in, until a reader needs another.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.layout import Order, held_shape, moves_data
from inlay.graph.quantized import Int8Parameters, Parameters, QuantizedWeight
from inlay.graph.values import constant, dims, is_float, name_of, origin
from inlay.tflite.names import UniqueNames
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.vocabulary import INT8_VERSIONS

# This is the width, in bits, of a node that is not quantized.
IN_FLOAT = 32


class Writer:
    """Holds the operators, and the tensor that stands for each value. `node` is the one that is being written."""

    def __init__(self, graph: ir.Graph, quantization: Int8Parameters) -> None:
        self.quantization = quantization
        self.node = graph[0]
        # Each operator has the node that it was written for.
        self.operators: dict[Operator, ir.Node] = {}
        # Each value has the tensor that holds it, and the order in which that holds its axes.
        self.held: dict[ir.Value, tuple[Tensor, Order]] = {}
        # A value that was flattened without a transpose has, for each element of a row, its place in the graph's row.
        self.shuffles: dict[ir.Value, Array] = {}

        values = list(graph.inputs)
        for node in graph:
            values.extend(node.outputs)
        self._names = UniqueNames(name_of(value) for value in values)
        self._producers: dict[Tensor, ir.Node] = {}

        # Each conversion of a tensor is written once, however many nodes read it.
        self._transposes: dict[tuple[Tensor, Order, Order], Tensor] = {}
        self._reshapes: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self._reshape_inputs: dict[Tensor, Tensor] = {}
        self._quantized: dict[tuple[Tensor, Parameters, str], Tensor] = {}
        self._dequantized: dict[Tensor, Tensor] = {}

    @property
    def bits(self) -> int:
        """The width of the node's activations."""
        return self.quantization.bits[name_of(self.node)]

    def encoding(self, value: ir.Value) -> Parameters | None:
        """The value's scale and zero point at the node's width, or None for indices and for float."""
        if not is_float(value) or self.bits == IN_FLOAT:
            return None
        return self.quantization.encodings[self.bits][name_of(value)]

    def fresh_name(self, label: str) -> str:
        return self._names.claim(f"{self.node.name}/{label}")

    def tensor(self, shape: Sequence[int], encoding: Parameters | None, label: str = "out") -> Tensor:
        """A new activation. With no encoding, it holds floats if the node is in float, and else indices."""
        name = self.fresh_name(label)
        shape = _with_an_axis(shape)
        if encoding is not None:
            return Tensor.encoded(name, shape, encoding)
        if self.bits == IN_FLOAT:
            return Tensor(name, "float32", shape)
        return Tensor(name, "int32", shape)

    def like(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        """A new activation with the type and the encoding of `source`."""
        name = self.fresh_name("out")
        return Tensor(name, source.dtype, _with_an_axis(shape), scale=source.scale, zero_point=source.zero_point)

    def integers(self, numbers: Any) -> Tensor:
        """A new int32 constant, such as a shape or a list of axes."""
        return Tensor.constant(self.fresh_name("setting"), np.array(numbers, np.int32))

    def rounded(self, array: Floats, encoding: Parameters | None) -> Tensor:
        """A new constant that holds the array in that encoding, or with none in float."""
        if encoding is None:
            return Tensor.constant(self.fresh_name("constant"), array.reshape(_with_an_axis(array.shape)))
        return Tensor.encoded(self.fresh_name("constant"), _with_an_axis(array.shape), encoding, array)

    def weight(self, weight: QuantizedWeight, label: str) -> Tensor:
        tensor = Tensor.constant(self.fresh_name(label), weight.integers)
        if self.bits == IN_FLOAT:
            return tensor
        return replace(tensor, scale=weight.scale, zero_point=weight.zero_point, axis=weight.axis or 0)

    def op(self, code: str, inputs: Sequence[Tensor | None], result: Tensor, kind: str = "", **options: Any) -> Tensor:
        """Add an operator. `kind` is the name of its table of options, less "Options"."""
        self.multi_op(code, inputs, [result], kind, **options)
        return result

    def multi_op(
        self, code: str, inputs: Sequence[Tensor | None], results: list[Tensor], kind: str = "", **options: Any
    ) -> None:
        if kind in ("Add", "Sub") and self.bits == 16:  # By default these would need scales that are powers of two.
            options["potScaleInt16"] = False
        operator = Operator(code, list(inputs), results, options=options, version=INT8_VERSIONS.get(code, 2))
        if kind:
            operator.options_name = f"{kind}Options"
        self.add(operator)

    def add(self, operator: Operator) -> None:
        operator.origin = origin(self.node)
        self.operators[operator] = self.node
        for tensor in operator.outputs:
            self._producers[tensor] = self.node

    def define(self, value: ir.Value, tensor: Tensor, order: Order) -> None:
        """Record that the tensor holds the value's elements in that order, whatever its shape."""
        self.held[value] = self.encoded(tensor, self.encoding(value)), order

    def read(self, value: ir.Value, order: Order, encoding: Parameters | None = None) -> Tensor:
        """The value with its axes in `order`, at the node's width. It has its own encoding unless another is given."""
        array = constant(value)
        if array is None:
            tensor, held_order = self.at_width(value, encoding)
            tensor = self.arranged(value, tensor, held_order, order)
            return self.encoded(tensor, encoding)

        array = array.transpose(order)
        encoding = encoding or self.encoding(value)
        if encoding or is_float(value):
            return self.rounded(array, encoding)
        return self.integers(array)

    def at_width(self, value: ir.Value, encoding: Parameters | None = None) -> tuple[Tensor, Order]:
        """The tensor that holds the value, and its order.

        It is converted if it was made at another width than the node's, or by an operator that is passed through. If
        it already has the type of a given `encoding`, it is left for the caller to requantize.
        """
        tensor, order = self.held[value]
        if not is_float(value):
            return tensor, order
        if self.bits == IN_FLOAT:
            return self.dequantized(tensor), order
        if encoding is None:
            return self.encoded(tensor, self.encoding(value)), order
        if tensor.dtype == _dtype_of(encoding):
            return tensor, order
        return self.encoded(tensor, encoding), order

    def arranged(self, value: ir.Value, tensor: Tensor, held_order: Order, order: Order) -> Tensor:
        """The tensor, which holds the value with its axes in `held_order`, with them in `order`."""
        if moves_data(dims(value), held_order, order):
            key = (tensor, held_order, order)
            if key not in self._transposes:
                source = self.reshaped(tensor, held_shape(value, held_order))
                permutation = self.integers([held_order.index(axis) for axis in order])
                result = self.like(tensor, held_shape(value, order))
                self._transposes[key] = self.op("TRANSPOSE", [source, permutation], result, "Transpose")
            tensor = self._transposes[key]
        return self.reshaped(tensor, held_shape(value, order))

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor in another shape. A reshape of a reshape goes back to the first one's input."""
        shape = _with_an_axis(shape)
        assert math.prod(shape) == math.prod(tensor.shape)
        tensor = self._reshape_inputs.get(tensor, tensor)
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return replace(self.like(tensor, shape), data=tensor.data.reshape(shape))
        if (tensor, shape) not in self._reshapes:
            result = self.copied(tensor, shape)
            self._reshapes[tensor, shape] = result
            self._reshape_inputs[result] = tensor
        return self._reshapes[tensor, shape]

    def copied(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The result of a new RESHAPE, even if the shape is the tensor's own."""
        inputs = [tensor, self.integers(shape)]
        with self._blaming_the_producer_of_a_float(tensor):
            return self.op("RESHAPE", inputs, self.like(tensor, shape), "Reshape", newShape=list(shape))

    def encoded(self, tensor: Tensor, encoding: Parameters | None) -> Tensor:
        """The tensor in that encoding, through a QUANTIZE if it has another or none."""
        if encoding is None:
            return tensor
        # Zero points of two types can be equal, so the types are compared too.
        dtype = _dtype_of(encoding)
        if encoding == tensor.encoding and dtype == tensor.dtype:
            return tensor
        key = (tensor, encoding, dtype)
        if key not in self._quantized:
            with self._blaming_the_producer_of_a_float(tensor):
                self._quantized[key] = self.op("QUANTIZE", [tensor], self.tensor(tensor.shape, encoding), "Quantize")
        return self._quantized[key]

    def dequantized(self, tensor: Tensor) -> Tensor:
        if tensor.scale is None:
            return tensor
        if tensor not in self._dequantized:
            result = tensor.in_float(self.fresh_name("float"))
            self._dequantized[tensor] = self.op("DEQUANTIZE", [tensor], result)
        return self._dequantized[tensor]

    @contextlib.contextmanager
    def _blaming_the_producer_of_a_float(self, tensor: Tensor) -> Iterator[None]:
        """Only the CPU can read a float tensor, and the node that made it is to blame for that, not its reader."""
        reader = self.node
        if tensor.dtype == "float32":
            self.node = self._producers.get(tensor, reader)
        yield
        self.node = reader


def _with_an_axis(shape: Sequence[int]) -> tuple[int, ...]:
    """A scalar gets one axis, as Vela leaves a tensor with none to the CPU."""
    return tuple(shape) or (1,)


def _dtype_of(encoding: Parameters) -> str:
    _, zero_point = encoding
    return zero_point.dtype.name
