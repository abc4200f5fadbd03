"""A TFLite file as plain objects."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import Parameters, QuantizedWeight

RESOURCE = "resource"  # the type of a variable's handle
PACKED = "int4"  # whose `data` is the file's own bytes
NPU_OPERATORS = {"ethos-u": "Vela", "NeutronGraph": "NXP's converter", "edgetpu-custom-op": "the Edge TPU compiler"}


@dataclass(eq=False)
class Tensor:
    name: str
    dtype: str  # NumPy's name, or RESOURCE or PACKED
    shape: tuple[int, ...]
    data: Array | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    axis: int = 0  # along which the scale varies
    open_axes: tuple[int, ...] = ()  # whose size in `shape` is only a placeholder
    is_variable: bool = False  # It keeps its values from run to run, as an LSTM's state does.

    @classmethod
    def constant(cls, name: str, array: Array) -> Tensor:
        return cls(name, array.dtype.name, array.shape, array)

    @classmethod
    def encoded(cls, name: str, shape: Sequence[int], encoding: Parameters, values: Floats | None = None) -> Tensor:
        """A quantized tensor, of its zero point's type. With `values`, it is a constant that holds them, rounded."""
        scale, zero_point = encoding
        data = None if values is None else Encoding(*encoding).quantize(values).reshape(shape)
        return cls(name, zero_point.dtype.name, tuple(shape), data, np.array([scale]), np.array([zero_point]))

    @property
    def bytes(self) -> int:
        count = math.prod(self.shape)
        if self.dtype == PACKED:
            return (count + 1) // 2
        return count * np.dtype("int32" if self.dtype == RESOURCE else self.dtype).itemsize

    @property
    def is_computed(self) -> bool:
        """Whether it is an input of the file or an operator's result."""
        return self.data is None and not self.is_variable

    @property
    def holds_indices(self) -> bool:
        """Whether its values are exact, and stand for no real numbers."""
        return self.scale is None and self.dtype != "float32"

    @property
    def encoding(self) -> Parameters | None:
        """The one scale and zero point of a quantized activation."""
        if self.scale is None or self.zero_point is None:
            return None
        return np.float32(self.scale.item()), np.dtype(self.dtype).type(self.zero_point.item())

    def weight(self) -> QuantizedWeight | None:
        """The tensor as a quantized weight, if it is one."""
        if self.data is None or self.scale is None or self.zero_point is None or self.dtype == PACKED:
            return None
        if self.scale.size == 1:
            return QuantizedWeight(self.data, self.scale.reshape(()), self.zero_point.reshape(()))
        return QuantizedWeight(self.data, self.scale, self.zero_point, self.axis)

    def in_float(self, name: str | None = None) -> Tensor:
        """The tensor as it would be in a float file."""
        if self.scale is None:
            return self
        weight = self.weight()
        return Tensor(name or self.name, "float32", self.shape, weight.real() if weight else None)


@dataclass(eq=False)
class Operator:
    code: str  # as the schema spells it, or a custom operator's own name
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options_name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    is_custom: bool = False
    custom_options: bytes | None = None
    intermediates: list[Tensor] = field(default_factory=list)  # which hold the scales of an LSTM's inner results
    origin: str = ""  # the name of the user's node that it came from, which no file holds

    @property
    def label(self) -> str:
        """Its name in reports. TFLite gives it none, and compilers keep those of tensors."""
        if self.outputs:
            return self.outputs[0].name
        return "/".join([*(tensor.name for tensor in self.inputs[:1] if tensor), self.code.lower()])

    @property
    def computed_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor and tensor.is_computed]

    @property
    def activations(self) -> list[Tensor]:
        return [*self.computed_inputs, *self.outputs]

    @property
    def called_subgraphs(self) -> list[int]:
        return [index for name, index in self.options.items() if name.endswith("SubgraphIndex")]

    @property
    def has_side_effects(self) -> bool:
        """Whether it must run even if nothing reads its results, as it may assign to a variable."""
        return not self.outputs or bool(self.called_subgraphs)

    @property
    def is_for_an_npu(self) -> bool:
        return self.is_custom and self.code in NPU_OPERATORS

    def substituted(self, tensors: Mapping[Tensor, Tensor]) -> Operator:
        inputs = [tensor and tensors.get(tensor, tensor) for tensor in self.inputs]
        return replace(self, inputs=inputs, outputs=[tensors.get(tensor, tensor) for tensor in self.outputs])


@dataclass
class Flatbuffer:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    subgraphs: list[Flatbuffer] = field(default_factory=list)  # that operators call, by indices from 1

    @property
    def tensors(self) -> list[Tensor]:
        inner = (t for each in self.operators for t in (*each.inputs, *each.outputs, *each.intermediates) if t)
        return list(dict.fromkeys((*self.inputs, *inner, *self.outputs)))

    @property
    def graphs(self) -> tuple[Flatbuffer, ...]:
        """Every subgraph, from the first, which is this one."""
        return self, *self.subgraphs

    def all_operators(self) -> Iterator[Operator]:
        """Those of every subgraph."""
        return (operator for graph in self.graphs for operator in graph.operators)

    def part(self, operators: Sequence[Operator], outputs: Sequence[Tensor]) -> Flatbuffer:
        """A file of some of the operators, which takes as inputs whatever they read of the others' results."""
        made = {tensor for operator in operators for tensor in operator.outputs}
        read = dict.fromkeys(tensor for each in operators for tensor in each.computed_inputs if tensor not in made)
        calls = any(operator.called_subgraphs for operator in operators)
        return Flatbuffer(list(read), list(outputs), list(operators), self.subgraphs if calls else [])

    def needed_for(self, outputs: Collection[Tensor]) -> list[Operator]:
        """The operators that lead to these tensors, in this run or through a variable in a later one."""
        wanted: set[Tensor | None] = set(outputs)
        kept = []
        for operator in reversed(self.operators):
            if operator.has_side_effects or wanted.intersection(operator.outputs):
                kept.append(operator)
                wanted.update(operator.inputs)
        return kept[::-1]
