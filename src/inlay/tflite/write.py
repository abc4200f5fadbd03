"""A float graph and its quantization become a channels-last TFLite file, with int8 weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.infer import working_on
from inlay.graph.layout import Order, held_shape, is_fused_clamp, order_of, plain
from inlay.graph.quantized import Int8Parameters
from inlay.graph.values import HELD_AS_DECLARED, is_float, is_passed_through, name_of, rank
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.to_tflite import TRANSLATIONS
from inlay.tflite.write_untouched import UntouchedWriter
from inlay.tflite.writer import IN_FLOAT, Writer


@dataclass(frozen=True)
class WrittenTflite:
    file: Flatbuffer
    # Each operator has the node that it came from.
    nodes: dict[Operator, ir.Node]
    # These tensors, inputs and outputs included, have as their last axis what is their second in the graph.
    channels_last: tuple[str, ...]


def write_tflite(graph: ir.Graph, quantization: Int8Parameters, source: Flatbuffer | None) -> WrittenTflite:
    """`source` is the TFLite file that the graph was read from, whose inputs and outputs keep their layout.

    With none, an image comes in and goes out with its channels last.
    """
    if len(graph) == 0:
        raise InputError(f"{graph.name} computes nothing: each output is an input.", "export the model again")
    return _GraphWriter(graph, quantization, source).write()


class _GraphWriter:
    def __init__(self, graph: ir.Graph, quantization: Int8Parameters, source: Flatbuffer | None) -> None:
        self._graph = graph
        self._source = source
        self._writer = Writer(graph, quantization)
        self._untouched = UntouchedWriter(self._writer, source)
        # Each tensor that has been given the name of a value is here, with whether its channels are last.
        self._named: dict[Tensor, bool] = {}

    def write(self) -> WrittenTflite:
        inputs = [self._write_input(value) for value in self._graph.inputs]
        for node in self._graph:
            self._write_node(node)
        outputs = [self._write_output(value, inputs) for value in dict.fromkeys(self._graph.outputs)]
        self._name_inner_tensors()

        file = Flatbuffer(inputs, outputs, list(self._writer.operators))
        file.operators = file.needed_for(outputs)
        if any(operator.called_subgraphs for operator in file.operators):
            file.subgraphs = self._untouched.subgraphs()
        nodes = {operator: self._writer.operators[operator] for operator in file.operators}
        channels_last = tuple(tensor.name for tensor, is_last in self._named.items() if is_last)
        return WrittenTflite(file, nodes, channels_last)

    def _write_input(self, value: ir.Value) -> Tensor:
        order = self._edge_order(value)
        tensor = self._input_tensor(value, held_shape(value, order))
        self._writer.held[value] = tensor, order
        if self._is_of_bytes(value) and tensor.dtype != "uint8" and tensor.encoding:
            tensor = self._bytes_before(value, tensor.shape, order)
        self._name_after(value, tensor, order)
        return tensor

    def _is_of_bytes(self, value: ir.Value) -> bool:
        original = self._source_input(value)
        is_uint8 = value.dtype == ir.DataType.UINT8 or (original is not None and original.dtype == "uint8")
        return is_uint8 and bool(value.uses())

    def _bytes_before(self, value: ir.Value, shape: Sequence[int], order: Order) -> Tensor:
        """An input of uint8 stays that, as a camera gives it so. One operator moves it to int8, and loses nothing."""
        writer = self._writer
        writer.node = value.consumers()[0]
        scale, zero_point = writer.quantization.encodings[8][name_of(_after_dequantizing(value))]
        given = writer.tensor(shape, (scale, np.uint8(int(zero_point) + 128)))
        writer.held[value] = writer.encoded(given, (scale, zero_point)), order
        return given

    def _input_tensor(self, value: ir.Value, shape: list[int]) -> Tensor:
        """An input is as wide as its widest reader, and float only if no reader computes in integers."""
        readers = value.consumers()
        if readers and all(is_passed_through(reader) for reader in readers):
            original = self._source_input(value)
            if original is not None and original.dtype != "float32":
                return replace(original)

        quantization = self._writer.quantization
        widths = {quantization.bits[name_of(reader)] for reader in readers}
        if is_float(value) and widths == {IN_FLOAT}:
            return Tensor("", "float32", tuple(shape))
        real = _after_dequantizing(value)
        if not is_float(real):
            return Tensor("", "int32", tuple(shape or (1,)))
        width = max(widths - {IN_FLOAT}, default=8)
        return self._writer.tensor(shape, quantization.encodings[width][name_of(real)])

    def _source_input(self, value: ir.Value) -> Tensor | None:
        if self._source is None:
            return None
        for tensor in self._source.inputs:
            if tensor.name == value.name:
                return tensor
        return None

    def _write_node(self, node: ir.Node) -> None:
        self._writer.node = node
        with working_on(node):
            if is_passed_through(node):
                self._untouched.write(node)
            elif not is_fused_clamp(node):
                TRANSLATIONS[node.op_type](node, self._writer)

    def _write_output(self, value: ir.Value, inputs: list[Tensor]) -> Tensor:
        writer = self._writer
        order = self._edge_order(value)
        writer.node = value.producer() or self._graph[-1]
        if value.is_graph_input():
            tensor = inputs[self._graph.inputs.index(value)]
        else:
            tensor, held_order = writer.held[value]
            tensor = writer.arranged(value, tensor, held_order, order)
        if tensor in self._named and value.producer() is not None:  # One tensor cannot have two names.
            tensor = writer.copied(tensor, tensor.shape)
        self._name_after(value, tensor, order)
        return tensor

    def _name_inner_tensors(self) -> None:
        """A tensor that holds one of the graph's values gets its name, by which `verify` pairs the two."""
        edge_names = {tensor.name for tensor in self._named}
        for value, (tensor, order) in self._writer.held.items():
            if tensor in self._named or value.name in edge_names:
                continue
            if not is_float(value) or value in self._writer.shuffles:
                continue
            has_its_shape = list(tensor.shape) == held_shape(value, order)
            if has_its_shape and order in (order_of(value), plain(rank(value))):
                self._name_after(value, tensor, order)

    def _name_after(self, value: ir.Value, tensor: Tensor, order: Order) -> None:
        tensor.name = name_of(value)
        self._named[tensor] = order != plain(rank(value))

    def _edge_order(self, value: ir.Value) -> Order:
        """The order of the axes of an input or an output."""
        if self._source is not None or value.meta.get(HELD_AS_DECLARED):
            return plain(rank(value))
        return order_of(value)


def _after_dequantizing(value: ir.Value) -> ir.Value:
    """The real numbers of an input that the model takes as integers, or else the input itself."""
    for reader in value.consumers():
        if reader.op_type == "DequantizeLinear":
            return reader.outputs[0]
    return value
