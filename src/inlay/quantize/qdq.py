"""Write QuantizeLinear, DequantizeLinear and Cast nodes around a float graph's operators, as a scheme asks."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import constant_value
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import content_digest
from inlay.graph.values import attribute, constant, is_used, made_by, name_of, operand

OWNER = "inlay.node"  # in an added node's metadata: the operator that it serves
_EXACT = "/exact"  # ends the name of an operator's own result, before it is rounded
LARGEST_HALF = float(np.finfo(np.float16).max)

Form = Encoding | Literal["float", "half"]  # how a tensor is held


class StoredIntegers(NamedTuple):
    """The scale, and the zero point if there is one, of an operand that is bound to its integers already."""

    parameters: Sequence[Array | ir.ExternalTensor]
    axis: int | None = None


class NodeForms(NamedTuple):
    """How a node reads its float operands and writes its float results, each by its index."""

    operands: Mapping[int, Form | QuantizedWeight | StoredIntegers]
    results: Mapping[int, Form]


class Scheme(ABC):
    """Decides how each tensor is held. The writer does the rest."""

    @abstractmethod
    def forms(self, node: ir.Node, clamp: ir.Node | None, made_in: Mapping[ir.Value, Form]) -> NodeForms:
        """The forms for one node, asked in the graph's order. `made_in` has that of each rounded result so far."""

    def absorbed_clamp(self, node: ir.Node) -> ir.Node | None:
        """A Relu or Clip after the node that the node's own saturation can stand for."""
        return None


def write_qdq(model: ir.Model, scheme: Scheme) -> None:
    """Change the model in place. Inputs and outputs stay float, and each name goes to the value in real numbers."""
    _Writer(model.graph, scheme).run()


def use_integer_edges(graph: ir.Graph, keep_float: Collection[str] = ()) -> None:
    """After `write_qdq`, let the graph take and give the integers themselves, under the same names."""
    for value in graph.inputs:
        for node in [reader for reader in value.consumers() if reader.op_type == "QuantizeLinear"]:
            value.type = operand(node, 2).type
            node.outputs[0].replace_all_uses_with(value)
            graph.remove(node, safe=True)
    for index, value in enumerate(list(graph.outputs)):
        if value.name not in keep_float and (restoring := made_by(value, "DequantizeLinear")):
            integers = operand(restoring)
            integers.name, value.name = value.name, integers.name
            integers.type = operand(restoring, 2).type
            integers.shape = value.shape
            graph.outputs[index] = integers
            if not value.uses():
                graph.remove(restoring, safe=True)


def restore_real_values(graph: ir.Graph, names: Collection[str]) -> None:
    """Give these tensors their names and float32 back, where every reader took them in fp16 and they were dropped."""
    made = {name_of(value): value for node in graph for value in node.outputs}
    for name in names:
        half = made.get(f"{name}{_EXACT}")
        if name not in made and half and half.dtype == ir.DataType.FLOAT16 and (maker := half.producer()):
            real = ir.val(name, ir.DataType.FLOAT, half.shape)
            graph.insert_after(maker, ir.node("Cast", [half], {"to": ir.DataType.FLOAT}, outputs=[real]))


def is_inside_an_integer_operator(value: ir.Value) -> bool:
    """Whether it lies between an operator on dequantized operands and its QuantizeLinear. A compiler makes one
    operator of those nodes, and cannot if anything else reads the value."""
    maker = value.producer()
    is_rounded = [reader.op_type for reader in value.consumers()] == ["QuantizeLinear"]
    return is_rounded and maker is not None and any(made_by(each, "DequantizeLinear") for each in maker.inputs)


def _quantizes_a_spare_result(node: ir.Node) -> bool:
    """Such a node must stay, though nothing reads it: an operator is in integers only if all its results are."""
    maker = operand(node).producer() if node.op_type == "QuantizeLinear" else None
    return maker is not None and len(maker.outputs) > 1


class _Writer:
    def __init__(self, graph: ir.Graph, scheme: Scheme) -> None:
        self._graph = graph
        self._scheme = scheme
        self._made_in: dict[ir.Value, Form] = {}
        self._copies: dict[tuple[ir.Value, Form], ir.Value] = {}
        self._count = 0
        self._node = graph[0]

    def run(self) -> None:
        graph = self._graph
        clamps = {node: clamp for node in graph if (clamp := self._scheme.absorbed_clamp(node))}
        absorbed = set(clamps.values())
        for node in list(graph):
            if node not in absorbed:
                self._node = node
                self._surround(node, clamps.get(node))
        for node in reversed(graph):
            if not any(map(is_used, node.outputs)) and not _quantizes_a_spare_result(node):
                graph.remove(node, safe=True)
        for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
            del graph.initializers[name]

    def _surround(self, node: ir.Node, clamp: ir.Node | None) -> None:
        while node.inputs and node.inputs[-1] is None:  # A provider may take an empty last input for a tensor.
            node.resize_inputs(len(node.inputs) - 1)
        forms = self._scheme.forms(node, clamp, self._made_in)
        for index, held in forms.operands.items():
            node.replace_input_with(index, self._read(operand(node, index), held))
        for index, form in forms.results.items():
            self._write(node.outputs[index], (clamp or node).outputs[index], form)
        if node.op_type == "Identity" and isinstance(forms.results.get(0), Encoding):
            node.outputs[0].replace_all_uses_with(operand(node))  # It only stood for a change of encoding.

    def _read(self, value: ir.Value, form: Form | QuantizedWeight | StoredIntegers) -> ir.Value:
        """The tensor as an operator reads it in this form."""
        if isinstance(form, QuantizedWeight):
            return self._dequantize(self._constant(form.integers), (form.scale, form.zero_point), form.axis)
        if isinstance(form, StoredIntegers):
            return self._dequantize(value, *form)
        if form == "half" and (array := constant(value)) is not None:
            return self._constant(np.asarray(np.clip(array, -LARGEST_HALF, LARGEST_HALF), np.float16))
        if form != "half" and form == self._made_in.get(value, "float"):
            return value
        if (value, form) not in self._copies:
            if isinstance(form, Encoding):
                self._copies[value, form] = self._round_trip(value, form)
            else:
                self._copies[value, form] = self._add("Cast", value, to=ir.DataType.FLOAT16)
        return self._copies[value, form]

    def _write(self, made: ir.Value, meant: ir.Value, form: Form) -> None:
        """Let all who read `meant` read `made`, rounded to the form, in real numbers."""
        if form == "float":
            return
        name = name_of(meant)
        readers = list(meant.uses())
        if isinstance(form, Encoding):
            real = self._round_trip(made, form, after=True)
        else:
            if attribute(self._node, "to") == ir.DataType.FLOAT:
                self._node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT16))
            made.type = ir.TensorType(ir.DataType.FLOAT16)  # Setting `dtype` would change every copy of the graph.
            real = self._add("Cast", made, to=ir.DataType.FLOAT, after=True)
            self._copies[real, "half"] = made
        meant.name = name + _EXACT
        real.name = name
        real.dtype = ir.DataType.FLOAT
        real.shape = made.shape
        for reader, index in readers:
            reader.replace_input_with(index, real)
        if meant.is_graph_output():
            self._graph.outputs[self._graph.outputs.index(meant)] = real
        self._made_in[real] = form

    def _round_trip(self, value: ir.Value, encoding: Encoding, *, after: bool = False) -> ir.Value:
        parameters = [self._parameter(np.asarray(each)) for each in encoding.parameters]
        integers = self._add("QuantizeLinear", value, *parameters, after=after)
        return self._add("DequantizeLinear", integers, *parameters, after=after)

    def _dequantize(
        self, integers: ir.Value, parameters: Sequence[Array | ir.ExternalTensor], axis: int | None
    ) -> ir.Value:
        options: dict[str, Any] = {} if axis is None else {"axis": axis}
        return self._add("DequantizeLinear", integers, *map(self._parameter, parameters), **options)

    def _constant(self, array: Array) -> ir.Value:
        return constant_value(self._graph, self._fresh_name(), array)

    def _parameter(self, data: Array | ir.ExternalTensor) -> ir.Value:
        """A scale or a zero point. It is named by its content, so that a graph holds each once."""
        name = data.name if isinstance(data, ir.ExternalTensor) else f"q_{content_digest(data)[:16]}"
        return constant_value(self._graph, str(name), data)

    def _add(self, op_type: str, *inputs: ir.Value, after: bool = False, **attributes: Any) -> ir.Value:
        name = self._fresh_name()
        node = ir.node(op_type, inputs, attributes, outputs=[ir.Value(name=name)], name=f"{name}/{op_type}")
        node.metadata_props[OWNER] = name_of(self._node)
        if after:
            self._graph.insert_after(inputs[0].producer() or self._node, node)
        else:
            self._graph.insert_before(self._node, node)
        return node.outputs[0]

    def _fresh_name(self) -> str:
        self._count += 1
        return f"{self._node.name}/q{self._count}"
