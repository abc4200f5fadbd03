"""A quantized TFLite file in the making. Each tensor keeps the order and the width that it was made in, until a reader
needs another."""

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
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.vocabulary import INT8_VERSIONS

IN_FLOAT = 32  # bits


class Writer:
    def __init__(self, graph: ir.Graph, quantization: Int8Parameters) -> None:
        self.quantization = quantization
        self.node = graph[0]  # that is being written
        self.operators: dict[Operator, ir.Node] = {}
        self.held: dict[ir.Value, tuple[Tensor, Order]] = {}
        self.shuffles: dict[ir.Value, Array] = {}  # for a row that was flattened as it lay: where each element is from
        self._taken = dict.fromkeys(map(name_of, (*graph.inputs, *(v for node in graph for v in node.outputs))), 1)
        self._derived: dict[tuple[object, ...], Tensor] = {}
        self._makers: dict[Tensor, ir.Node] = {}

    @property
    def bits(self) -> int:
        """The width of the node's activations."""
        return self.quantization.bits[name_of(self.node)]

    def encoding(self, value: ir.Value) -> Parameters | None:
        """The tensor's scale and zero point at the node's width, or None for indices and for float."""
        is_quantized = is_float(value) and self.bits != IN_FLOAT
        return self.quantization.encodings[self.bits][name_of(value)] if is_quantized else None

    def fresh_name(self, label: str) -> str:
        name = wanted = f"{self.node.name}/{label}"
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name

    def tensor(self, shape: Sequence[int], encoding: Parameters | None, label: str = "out") -> Tensor:
        """A new tensor. A scalar gets one axis, as Vela leaves a tensor with none to the CPU."""
        if encoding is None:
            return Tensor(self.fresh_name(label), "float32" if self.bits == IN_FLOAT else "int32", tuple(shape or (1,)))
        return Tensor.encoded(self.fresh_name(label), shape or (1,), encoding)

    def integers(self, numbers: Any) -> Tensor:
        return Tensor.constant(self.fresh_name("setting"), np.array(numbers, np.int32))

    def rounded(self, array: Floats, encoding: Parameters) -> Tensor:
        return Tensor.encoded(self.fresh_name("constant"), array.shape or (1,), encoding, array)

    def weight(self, weight: QuantizedWeight, label: str) -> Tensor:
        tensor = Tensor.constant(self.fresh_name(label), weight.integers)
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
        name = f"{kind}Options" if kind else None
        self.add(Operator(code, list(inputs), results, name, options, INT8_VERSIONS.get(code, 2)))

    def add(self, operator: Operator) -> None:
        operator.origin = origin(self.node)
        self.operators[operator] = self.node
        self._makers |= dict.fromkeys(operator.outputs, self.node)

    def like(self, source: Tensor, shape: Sequence[int]) -> Tensor:
        return Tensor(self.fresh_name("out"), source.dtype, tuple(shape or (1,)), None, source.scale, source.zero_point)

    def read(self, value: ir.Value, order: Order, encoding: Parameters | None = None) -> Tensor:
        """The tensor with its axes in `order`, at the node's width. It has its own encoding unless another is given."""
        if (array := constant(value)) is not None:
            array = array.transpose(order)
            if encoding := encoding or self.encoding(value):
                return self.rounded(array, encoding)
            return Tensor.constant(self.fresh_name("constant"), array) if is_float(value) else self.integers(array)
        return self.encoded(self.arranged(value, *self.at_width(value, encoding), order), encoding)

    def at_width(self, value: ir.Value, encoding: Parameters | None = None) -> tuple[Tensor, Order]:
        """The tensor as it lies, converted if it was made at another width than the node's, or passed through."""
        tensor, lying = self.held[value]
        if not is_float(value):
            return tensor, lying
        if self.bits == IN_FLOAT:
            return self.dequantized(tensor), lying
        is_left_to_the_caller = encoding and tensor.dtype == encoding[1].dtype
        return tensor if is_left_to_the_caller else self.encoded(tensor, encoding or self.encoding(value)), lying

    def arranged(self, value: ir.Value, tensor: Tensor, lying: Order, order: Order) -> Tensor:
        """The tensor, which holds the value with its axes `lying` in one order, in another."""
        if moves_data(dims(value), lying, order):
            if (tensor, lying, order) not in self._derived:
                source = self.reshaped(tensor, held_shape(value, lying))
                inputs = source, self.integers(list(map(lying.index, order)))
                result = self.op("TRANSPOSE", inputs, self.like(tensor, held_shape(value, order)), "Transpose")
                self._derived[tensor, lying, order] = result
            tensor = self._derived[tensor, lying, order]
        return self.reshaped(tensor, held_shape(value, order))

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor in another shape. A reshape of a reshape goes back to the first one's input."""
        shape = tuple(shape) or (1,)
        assert math.prod(shape) == math.prod(tensor.shape)
        tensor = self._derived.get((tensor, "source"), tensor)
        if tensor.shape == shape:
            return tensor
        if tensor.data is not None:
            return replace(self.like(tensor, shape), data=tensor.data.reshape(shape))
        if (tensor, shape) not in self._derived:
            result = self.copied(tensor, shape)
            self._derived[tensor, shape] = result
            self._derived[result, "source"] = tensor
        return self._derived[tensor, shape]

    def copied(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        inputs = tensor, self.integers(shape)
        with self._on_behalf_of_a_float(tensor):
            return self.op("RESHAPE", inputs, self.like(tensor, shape), "Reshape", newShape=list(shape))

    def encoded(self, tensor: Tensor, encoding: Parameters | None) -> Tensor:
        if encoding is None or (encoding == tensor.encoding and encoding[1].dtype == tensor.dtype):
            return tensor
        key = tensor, *encoding, encoding[1].dtype
        if key not in self._derived:
            with self._on_behalf_of_a_float(tensor):
                self._derived[key] = self.op("QUANTIZE", [tensor], self.tensor(tensor.shape, encoding), "Quantize")
        return self._derived[key]

    def dequantized(self, tensor: Tensor) -> Tensor:
        if tensor.scale is not None and (tensor, "float") not in self._derived:
            self._derived[tensor, "float"] = self.op("DEQUANTIZE", [tensor], tensor.in_float(self.fresh_name("float")))
        return self._derived.get((tensor, "float"), tensor)

    def define(self, value: ir.Value, tensor: Tensor, order: Order) -> None:
        """The tensor holds the value's elements in that order, whatever its shape."""
        self.held[value] = self.encoded(tensor, self.encoding(value)), order

    @contextlib.contextmanager
    def _on_behalf_of_a_float(self, tensor: Tensor) -> Iterator[None]:
        """Only the CPU can read a float tensor, and the node that made it is to blame for that, not its reader."""
        reader = self.node
        self.node = self._makers.get(tensor, reader) if tensor.dtype == "float32" else reader
        yield
        self.node = reader
