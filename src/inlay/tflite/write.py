"""A float graph and its quantization become a full-int8, channels-last TFLite file."""

from dataclasses import dataclass

import onnx_ir as ir

from inlay.graph.infer import working_on
from inlay.graph.layout import held_shape, is_fused_clamp, order_of, plain
from inlay.graph.quantized import Int8Parameters
from inlay.graph.values import is_float, name_of, rank
from inlay.tflite.flatbuffer import Flatbuffer, Operator, Tensor
from inlay.tflite.to_tflite import TRANSLATIONS
from inlay.tflite.writer import Writer


@dataclass(frozen=True)
class WrittenTflite:
    file: Flatbuffer
    nodes: dict[Operator, ir.Node]  # that each operator came from
    channels_last: tuple[str, ...]  # the tensors, edges included, whose second axis in the graph is their last here


def write_tflite(graph: ir.Graph, quantization: Int8Parameters, *, keeps_edges: bool) -> WrittenTflite:
    """Unless it `keeps_edges` as they are, an image comes in and goes out with its channels last."""
    writer = Writer(graph, quantization)
    names = dict[Tensor, tuple[str, bool]]()

    def name(tensor: Tensor, value: ir.Value, order: tuple[int, ...]) -> None:
        tensor.name = name_of(value)
        names[tensor] = (name_of(value), order != plain(rank(value)))

    inputs, outputs = [], []
    for value in graph.inputs:
        order = plain(rank(value)) if keeps_edges else order_of(value)
        restored = (reader.outputs[0] for reader in value.consumers() if reader.op_type == "DequantizeLinear")
        inputs.append(writer.tensor(held_shape(value, order), writer.encoding(next(restored, value))))
        writer.held[value] = inputs[-1], order
        name(inputs[-1], value, order)
    for writer.node in graph:
        if not is_fused_clamp(writer.node):
            with working_on(writer.node):
                TRANSLATIONS[writer.node.op_type](writer.node, writer)
    for value in dict.fromkeys(graph.outputs):
        order = plain(rank(value)) if keeps_edges else order_of(value)
        writer.node = value.producer() or graph[-1]
        tensor = inputs[graph.inputs.index(value)] if value.is_graph_input() else writer.read(value, order)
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
    operators = _needed(list(writer.operators), outputs)
    return WrittenTflite(
        Flatbuffer(inputs, outputs, operators),
        {each: writer.operators[each] for each in operators},
        tuple(each for each, is_last in names.values() if is_last),
    )


def _needed(operators: list[Operator], outputs: list[Tensor]) -> list[Operator]:
    wanted: set[Tensor | None] = set(outputs)
    kept = []
    for operator in reversed(operators):
        if wanted.intersection(operator.outputs):
            kept.append(operator)
            wanted.update(operator.inputs)
    return kept[::-1]
