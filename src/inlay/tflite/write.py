"""A float graph and its quantization become a channels-last TFLite file, with int8 weights."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.infer import working_on
from inlay.graph.layout import Order, held_shape, is_fused_clamp, order_of, plain
from inlay.graph.quantized import Int8Parameters
from inlay.graph.values import is_float, is_passed_through, name_of, rank
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.to_tflite import TRANSLATIONS
from inlay.tflite.write_untouched import UntouchedWriter
from inlay.tflite.writer import IN_FLOAT, Writer


@dataclass(frozen=True)
class WrittenTflite:
    file: Flatbuffer
    nodes: dict[Operator, ir.Node]  # that each operator came from
    channels_last: tuple[str, ...]  # the tensors, edges included, whose second axis in the graph is their last here


def write_tflite(graph: ir.Graph, quantization: Int8Parameters, source: Flatbuffer | None) -> WrittenTflite:
    """`source` is the TFLite file that the graph was read from, whose edges keep their layout. With none, an image
    comes in and goes out with its channels last."""
    if not len(graph):
        raise InputError(f"{graph.name} computes nothing: each output is an input.", "export the model again")
    writer = Writer(graph, quantization)
    untouched = UntouchedWriter(writer, source)
    names = dict[Tensor, tuple[str, bool]]()

    def name(tensor: Tensor, value: ir.Value, order: Order) -> None:
        tensor.name = name_of(value)
        names[tensor] = (name_of(value), order != plain(rank(value)))

    inputs, outputs = [], []
    for value in graph.inputs:
        order = plain(rank(value)) if source else order_of(value)
        inputs.append(_input(value, order, writer, source))
        writer.held[value] = inputs[-1], order
        name(inputs[-1], value, order)
    for writer.node in graph:
        with working_on(writer.node):
            if is_passed_through(writer.node):
                untouched.write(writer.node)
            elif not is_fused_clamp(writer.node):
                TRANSLATIONS[writer.node.op_type](writer.node, writer)
    for value in dict.fromkeys(graph.outputs):
        order = plain(rank(value)) if source else order_of(value)
        writer.node = value.producer() or graph[-1]
        if value.is_graph_input():
            tensor = inputs[graph.inputs.index(value)]
        else:
            tensor = writer.arranged(value, *writer.held[value], order)
        outputs.append(writer.copied(tensor, tensor.shape) if tensor in names and value.producer() else tensor)
        name(outputs[-1], value, order)
    # A tensor that holds one of the graph's keeps its name, by which `verify` pairs them.
    edges = {each for each, _ in names.values()}
    for value, (tensor, order) in writer.held.items():
        is_whole = is_float(value) and value not in writer.shuffles and list(tensor.shape) == held_shape(value, order)
        if (
            is_whole
            and tensor not in names
            and value.name not in edges
            and order in (order_of(value), plain(rank(value)))
        ):
            name(tensor, value, order)
    file = Flatbuffer(inputs, outputs, list(writer.operators))
    operators = file.needed_for(outputs)
    subgraphs = untouched.subgraphs() if any(each.called_subgraphs for each in operators) else []
    return WrittenTflite(
        replace(file, operators=operators, subgraphs=subgraphs),
        {each: writer.operators[each] for each in operators},
        tuple(each for each, is_last in names.values() if is_last),
    )


def _input(value: ir.Value, order: Order, writer: Writer, source: Flatbuffer | None) -> Tensor:
    """An input is as wide as its widest reader, and float only if no reader computes in integers."""
    readers = value.consumers()
    own = next((tensor for tensor in source.inputs if tensor.name == value.name), None) if source else None
    if own and readers and all(map(is_passed_through, readers)) and own.dtype != "float32":
        return replace(own)
    bits = writer.quantization.bits
    in_integers = [reader for reader in readers if bits[name_of(reader)] != IN_FLOAT]
    if is_float(value) and readers and not in_integers:
        return Tensor("", "float32", tuple(held_shape(value, order)))
    held = next((reader.outputs[0] for reader in readers if reader.op_type == "DequantizeLinear"), value)
    if not is_float(held):
        return Tensor("", "int32", tuple(held_shape(value, order) or (1,)))
    width = max((bits[name_of(reader)] for reader in in_integers), default=8)
    return writer.tensor(held_shape(value, order), writer.quantization.encodings[width][name_of(held)])
