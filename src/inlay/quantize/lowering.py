"""Write a scheme into a float graph, as QuantizeLinear, DequantizeLinear and Cast nodes around its operators."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.operators import MOVES_DATA, data_inputs, setting_inputs
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import attribute, constant, is_float, is_used, name_of, operand, results
from inlay.quantize.constants import MULTIPLIES, round_constant
from inlay.quantize.encodings import Encoding
from inlay.quantize.half import LARGEST
from inlay.quantize.scheme import BITS, Form, Scheme

OWNER = "inlay.node"  # in an added node's metadata: the operator that it serves
_KEEPS_ENCODING = MOVES_DATA | {"Resize"}
_HAS_TYPED_SETTINGS = ("Clip", "OneHot", "Pad")


def lower(model: ir.Model, scheme: Scheme) -> None:
    """The graph's inputs and outputs stay float. Each tensor's name goes to its value in real numbers."""
    _Lowering(model.graph, scheme).run()


class _Lowering:
    def __init__(self, graph: ir.Graph, scheme: Scheme) -> None:
        self._graph, self._scheme = graph, scheme
        self._home: dict[ir.Value, Form] = {}  # the form in which each tensor is made
        self._copies: dict[tuple[ir.Value, Form], ir.Value] = {}
        self._given = set(scheme.given.values())
        self._count = 0
        self._node = graph[0]

    def run(self) -> None:
        graph, nodes = self._graph, list(self._graph)
        clamps = {node: clamp for node in nodes if (clamp := self._scheme.absorbed_clamp(node))}
        absorbed = set(clamps.values())
        for node in nodes:
            if node not in absorbed:
                self._node = node
                self._lower(node, clamps.get(node))
        for node in reversed(graph):
            if not any(map(is_used, node.outputs)):
                graph.remove(node, safe=True)
        for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
            del graph.initializers[name]

    def _lower(self, node: ir.Node, clamp: ir.Node | None) -> None:
        scheme, precision = self._scheme, self._scheme.precisions.get(name_of(node))
        while node.inputs and node.inputs[-1] is None:  # The provider takes an empty last input for a tensor.
            node.resize_inputs(len(node.inputs) - 1)
        floats = [(index, value) for index, value in data_inputs(node) if is_float(value)]
        outputs = [(value, clamp.outputs[0] if clamp else value) for value in results(node) if is_float(value)]
        if precision is None or node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            for index, value in floats:
                if value not in self._home:  # An input of the graph, which may have come with an encoding.
                    node.replace_input_with(index, self._read(value, self._source(value, "float")))
            forms: list[Form] = [scheme.given.get(name_of(value), "float") for value, _ in outputs]
        elif precision == "fp16":
            self._compute_in_half(node, floats)
            forms = ["half"] * len(outputs)
        else:
            result = outputs[0][1] if outputs and node.op_type in MULTIPLIES else None
            planned = result and (scheme.given.get(name_of(result)) or scheme.encoding(result, BITS[precision]))
            kept = self._read_quantized(node, floats, BITS[precision], float(planned.scale) if planned else 0)
            bits = kept.bits if kept else BITS[precision]
            forms = [scheme.given.get(name_of(meant)) or kept or scheme.encoding(meant, bits) for _, meant in outputs]
        for (value, meant), form in zip(outputs, forms, strict=True):
            self._write(value, meant, form)
        if node.op_type == "Identity" and floats and precision in BITS:  # It stood for a change of encoding.
            node.outputs[0].replace_all_uses_with(operand(node))

    def _source(self, value: ir.Value, otherwise: Form) -> Form:
        return self._home.get(value) or self._scheme.given.get(name_of(value)) or otherwise

    def _compute_in_half(self, node: ir.Node, floats: list[tuple[int, ir.Value]]) -> None:
        if node.op_type in _HAS_TYPED_SETTINGS:
            floats += [(node.inputs.index(value), value) for value in setting_inputs(node) if is_float(value)]
        for index, value in floats:
            array = constant(value)
            half = self._read(value, "half") if array is None else self._constant(_as_half(array))
            node.replace_input_with(index, half)
        if attribute(node, "to") == ir.DataType.FLOAT:
            node.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT16))

    def _read_quantized(
        self, node: ir.Node, floats: list[tuple[int, ir.Value]], bits: int, output_scale: float
    ) -> Encoding | None:
        """Returns the encoding of the node's results, if its operands' settles that."""
        scales: list[Floats] = []
        kept = None
        for index, value in floats:
            if constant(value) is None:
                encoding = self._operand_encoding(node, index, value, bits)
                node.replace_input_with(index, self._read(value, encoding))
                scales.append(np.asarray(encoding.scale))
            else:
                weight = round_constant(node, index, bits, scales, output_scale, self._scheme.target.has_16_bit_weights)
                node.replace_input_with(index, self._restore(weight))
                scales.append(weight.scale)
                encoding = Encoding(np.float32(weight.scale.max()), weight.zero_point.max())
            kept = kept or encoding
        if node.op_type == "Log" and kept and bits == 16:
            return self._scheme.logarithm(kept)
        pads_with_zero = node.op_type == "Pad" and not any(map(is_float, setting_inputs(node)))
        return kept if node.op_type in _KEEPS_ENCODING or pads_with_zero else None

    def _operand_encoding(self, node: ir.Node, index: int, value: ir.Value, bits: int) -> Encoding:
        source = self._source(value, "float")
        is_given = source in self._given
        if index == 1 and node.op_type in MULTIPLIES and bits == 16 and not is_given:
            return self._scheme.multiplier(value)
        if isinstance(source, Encoding) and (source.bits == bits or node.op_type in MOVES_DATA):
            return source
        if isinstance(source, Encoding) and is_given:
            return source if index and node.op_type in MULTIPLIES else Encoding.unsigned(bits, *source.span)
        return self._scheme.encoding(value, bits)

    def _read(self, value: ir.Value, form: Form) -> ir.Value:
        """The tensor as an operator of this form reads it."""
        if self._home.get(value, "float") == form != "half":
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
        name, readers, shape = name_of(meant), list(meant.uses()), made.shape
        if isinstance(form, Encoding):
            real = self._round_trip(made, form, after=True)
        else:
            made.type = ir.TensorType(ir.DataType.FLOAT16)  # Setting `dtype` would change every copy of the graph.
            real = self._add("Cast", made, to=ir.DataType.FLOAT, after=True)
            self._copies[real, "half"] = made
        meant.name = f"{name}/exact"
        real.name, real.dtype, real.shape = name, ir.DataType.FLOAT, shape
        for reader, index in readers:
            reader.replace_input_with(index, real)
        if meant.is_graph_output():
            self._graph.outputs[self._graph.outputs.index(meant)] = real
        self._home[real] = form

    def _round_trip(self, value: ir.Value, encoding: Encoding, *, after: bool = False) -> ir.Value:
        parameters = self._constant(np.asarray(encoding.scale)), self._constant(np.asarray(encoding.zero_point))
        integers = self._add("QuantizeLinear", value, *parameters, after=after)
        return self._add("DequantizeLinear", integers, *parameters, after=after)

    def _restore(self, weight: QuantizedWeight) -> ir.Value:
        inputs = (self._constant(array) for array in (weight.integers, weight.scale, weight.zero_point))
        options: dict[str, Any] = {} if weight.axis is None else {"axis": weight.axis}
        return self._add("DequantizeLinear", *inputs, **options)

    def _constant(self, array: Array) -> ir.Value:
        value = ir.val(self._fresh_name(), const_value=ir.tensor(array))
        self._graph.register_initializer(value)
        return value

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


def _as_half(array: Floats) -> Floats:
    return np.asarray(np.clip(array, -LARGEST, LARGEST), np.float16)
