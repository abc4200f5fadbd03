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

# The type of a variable's handle.
RESOURCE = "resource"
# The type of a weight with two values in each byte. Its `data` is the file's own bytes.
PACKED = "int4"
# The custom operators that NPUs' compilers leave in a file, each with the name of its compiler.
NPU_OPERATORS = {"ethos-u": "Vela", "NeutronGraph": "NXP's converter", "edgetpu-custom-op": "the Edge TPU compiler"}


@dataclass(eq=False)
class Tensor:
    name: str
    # The type has NumPy's name, or is RESOURCE or PACKED.
    dtype: str
    shape: tuple[int, ...]
    data: Array | None = None
    scale: Array | None = None
    zero_point: Array | None = None
    # The scale varies along this axis.
    axis: int = 0
    # The sizes of these axes in `shape` are only placeholders.
    open_axes: tuple[int, ...] = ()
    # A variable keeps its values from run to run, as an LSTM's state does.
    is_variable: bool = False
    # This is what the file's signature calls an input or an output.
    signature_name: str | None = None

    @classmethod
    def constant(cls, name: str, array: Array) -> Tensor:
        return cls(name, array.dtype.name, array.shape, array)

    @classmethod
    def encoded(cls, name: str, shape: Sequence[int], encoding: Parameters, values: Floats | None = None) -> Tensor:
        """A quantized tensor, of its zero point's type. With `values`, it is a constant that holds them, rounded."""
        scale, zero_point = encoding
        data = None
        if values is not None:
            data = Encoding(scale, zero_point).quantize(values).reshape(shape)
        return cls(name, zero_point.dtype.name, tuple(shape), data, np.array([scale]), np.array([zero_point]))

    @property
    def bytes(self) -> int:
        count = math.prod(self.shape)
        if self.dtype == PACKED:
            return (count + 1) // 2
        if self.dtype == RESOURCE:
            return count * np.dtype("int32").itemsize
        return count * np.dtype(self.dtype).itemsize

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
        data = None
        if weight := self.weight():
            data = weight.real()
        return Tensor(name or self.name, "float32", self.shape, data)


@dataclass(eq=False)
class Operator:
    # The code is as the schema spells it, or is a custom operator's own name.
    code: str
    # An optional input that is left out is None.
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options_name: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    version: int = 1
    is_custom: bool = False
    custom_options: bytes | None = None
    # These hold the scales of an LSTM's inner results.
    intermediates: list[Tensor] = field(default_factory=list)
    # This names the user's node that the operator came from. No file holds it.
    origin: str = ""

    @property
    def label(self) -> str:
        """Its name in reports. TFLite gives an operator no name, and compilers keep those of tensors."""
        if self.outputs:
            return self.outputs[0].name
        if self.inputs and self.inputs[0] is not None:
            return f"{self.inputs[0].name}/{self.code.lower()}"
        return self.code.lower()

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    @property
    def given_inputs(self) -> list[Tensor]:
        """Its inputs, without those that are left out."""
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def computed_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.given_inputs if tensor.is_computed]

    @property
    def activations(self) -> list[Tensor]:
        return [*self.computed_inputs, *self.outputs]

    @property
    def subgraph_options(self) -> list[str]:
        """The names of the options that hold the index of a subgraph."""
        return [name for name in self.options if name.endswith("SubgraphIndex")]

    @property
    def called_subgraphs(self) -> list[int]:
        return [self.options[name] for name in self.subgraph_options]

    @property
    def has_side_effects(self) -> bool:
        """Whether it must run even if nothing reads its results, as it may assign to a variable."""
        return not self.outputs or bool(self.called_subgraphs)

    @property
    def is_for_an_npu(self) -> bool:
        return self.is_custom and self.code in NPU_OPERATORS

    def substituted(self, replacements: Mapping[Tensor, Tensor]) -> Operator:
        """A copy in which some of the inputs and outputs are replaced."""
        inputs = list(self.inputs)
        for index, tensor in enumerate(self.inputs):
            if tensor is not None and tensor in replacements:
                inputs[index] = replacements[tensor]
        outputs = [replacements.get(tensor, tensor) for tensor in self.outputs]
        return replace(self, inputs=inputs, outputs=outputs)


@dataclass
class Flatbuffer:
    """A file's main subgraph, which holds those that it calls, or one of those."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]
    # Operators call these by their indices, which start from 1.
    subgraphs: list[Flatbuffer] = field(default_factory=list)

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors of this subgraph, each once, in the order in which they are first used."""
        used = list(self.inputs)
        for operator in self.operators:
            used += operator.given_inputs
            used += operator.outputs
            used += operator.intermediates
        used += self.outputs
        return list(dict.fromkeys(used))

    @property
    def graphs(self) -> tuple[Flatbuffer, ...]:
        """Every subgraph, from the first, which is this one."""
        return self, *self.subgraphs

    def all_operators(self) -> Iterator[Operator]:
        """The operators of every subgraph."""
        for graph in self.graphs:
            yield from graph.operators

    def all_tensors(self) -> Iterator[Tensor]:
        """The tensors of every subgraph."""
        for graph in self.graphs:
            yield from graph.tensors

    def part(self, operators: Sequence[Operator], outputs: Sequence[Tensor]) -> Flatbuffer:
        """A file of some of the operators, which takes as inputs whatever they read of the others' results."""
        made_inside = set()
        read = []
        for operator in operators:
            made_inside.update(operator.outputs)
            read += operator.computed_inputs
        inputs = [tensor for tensor in dict.fromkeys(read) if tensor not in made_inside]

        part = Flatbuffer(inputs, list(outputs), list(operators))
        if any(operator.called_subgraphs for operator in operators):
            part.subgraphs = self.subgraphs
        return part

    def needed_for(self, outputs: Collection[Tensor]) -> list[Operator]:
        """The operators that lead to these tensors, in this run or through a variable in a later one."""
        wanted = set(outputs)
        needed = []
        for operator in reversed(self.operators):
            if operator.has_side_effects or wanted.intersection(operator.outputs):
                needed.append(operator)
                wanted.update(operator.given_inputs)
        needed.reverse()
        return needed
