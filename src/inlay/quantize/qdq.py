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

# Under this key, an added node's metadata names the operator that it serves.
OWNER = "inlay.node"
# This ends the name of an operator's own result, before it is rounded.
_EXACT = "/exact"
LARGEST_HALF = float(np.finfo(np.float16).max)

# A form is how a tensor is held: in integers, in float32 or in fp16.
Form = Encoding | Literal["float", "half"]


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


def take_integers(graph: ir.Graph, value: ir.Value) -> None:
    """After `write_qdq`, let an input be the integers that it would be rounded to."""
    quantizers = [reader for reader in value.consumers() if reader.op_type == "QuantizeLinear"]
    for quantizer in quantizers:
        value.type = operand(quantizer, 2).type
        quantizer.outputs[0].replace_all_uses_with(value)
        graph.remove(quantizer, safe=True)


def use_integer_edges(graph: ir.Graph, keep_float: Collection[str] = ()) -> None:
    """After `write_qdq`, let the graph take and give the integers themselves, under the same names."""
    for value in graph.inputs:
        take_integers(graph, value)
    for index, value in enumerate(list(graph.outputs)):
        dequantizer = made_by(value, "DequantizeLinear")
        if dequantizer is None or value.name in keep_float:
            continue
        integers = operand(dequantizer)
        integers.name, value.name = value.name, integers.name
        integers.type = operand(dequantizer, 2).type
        integers.shape = value.shape
        graph.outputs[index] = integers
        if not value.uses():
            graph.remove(dequantizer, safe=True)


def restore_real_values(graph: ir.Graph, names: Collection[str]) -> None:
    """Give these tensors their names and float32 back, where every reader took them in fp16 and they were dropped."""
    computed = {}
    for node in graph:
        for value in node.outputs:
            computed[name_of(value)] = value
    for name in names:
        half = computed.get(f"{name}{_EXACT}")
        if name in computed or half is None or half.dtype != ir.DataType.FLOAT16:
            continue
        producer = half.producer()
        assert producer is not None
        real = ir.val(name, ir.DataType.FLOAT, half.shape)
        graph.insert_after(producer, ir.node("Cast", [half], {"to": ir.DataType.FLOAT}, outputs=[real]))


def is_inside_an_integer_operator(value: ir.Value) -> bool:
    """Whether it lies between an operator on dequantized operands and its QuantizeLinear. A compiler makes one
    operator of those nodes, and cannot if anything else reads the value."""
    producer = value.producer()
    readers = [reader.op_type for reader in value.consumers()]
    if producer is None or readers != ["QuantizeLinear"]:
        return False
    return any(made_by(source, "DequantizeLinear") for source in producer.inputs)


def _quantizes_a_spare_result(node: ir.Node) -> bool:
    """Such a node must stay, though nothing reads it: an operator is in integers only if all its results are."""
    if node.op_type != "QuantizeLinear":
        return False
    producer = operand(node).producer()
    return producer is not None and len(producer.outputs) > 1


class _Writer:
    def __init__(self, graph: ir.Graph, scheme: Scheme) -> None:
        self._graph = graph
        self._scheme = scheme
        self._made_in: dict[ir.Value, Form] = {}
        self._copies: dict[tuple[ir.Value, Form], ir.Value] = {}
        self._count = 0
        self._node = graph[0]

    def run(self) -> None:
        clamps = {}
        for node in self._graph:
            clamp = self._scheme.absorbed_clamp(node)
            if clamp:
                clamps[node] = clamp
        absorbed = set(clamps.values())
        for node in list(self._graph):
            if node not in absorbed:
                self._node = node
                self._surround(node, clamps.get(node))
        self._remove_unused()

    def _remove_unused(self) -> None:
        graph = self._graph
        for node in reversed(graph):
            is_needed = any(is_used(value) for value in node.outputs)
            if not is_needed and not _quantizes_a_spare_result(node):
                graph.remove(node, safe=True)
        for name, value in list(graph.initializers.items()):
            if not is_used(value):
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
            return self._dequantize(value, form.parameters, form.axis)
        if form == "half":
            array = constant(value)
            if array is not None:
                clipped = np.clip(array, -LARGEST_HALF, LARGEST_HALF)
                return self._constant(np.asarray(clipped, np.float16))
        elif form == self._made_in.get(value, "float"):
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
        parameters = [self._parameter(np.asarray(parameter)) for parameter in encoding.parameters]
        integers = self._add("QuantizeLinear", value, *parameters, after=after)
        return self._add("DequantizeLinear", integers, *parameters, after=after)

    def _dequantize(
        self, integers: ir.Value, parameters: Sequence[Array | ir.ExternalTensor], axis: int | None
    ) -> ir.Value:
        values = [self._parameter(parameter) for parameter in parameters]
        if axis is None:
            return self._add("DequantizeLinear", integers, *values)
        return self._add("DequantizeLinear", integers, *values, axis=axis)

    def _constant(self, array: Array) -> ir.Value:
        return constant_value(self._graph, self._fresh_name(), array)

    def _parameter(self, data: Array | ir.ExternalTensor) -> ir.Value:
        """A scale or a zero point. It is named by its content, so that a graph holds each once."""
        if isinstance(data, ir.ExternalTensor):
            name = str(data.name)
        else:
            name = f"q_{content_digest(data)[:16]}"
        return constant_value(self._graph, name, data)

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
