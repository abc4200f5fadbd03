"""Turn a float graph into the QDQ form that the vendor's compiler takes."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from inlay.graph.builder import constant_value, unbound_weights
from inlay.graph.store import WeightStore
from inlay.quantize.encodings import Encoding


def insert_qdq(
    model: ir.Model, encodings: Mapping[str, Encoding], store: WeightStore, float_outputs: Collection[str] = ()
) -> None:
    """Quantize every activation, and bind every weight to its integers in `store`.

    Inputs and outputs keep their names and become integers, but for `float_outputs`: converting at the edge of every
    graph would cost more than some of the layers do. An Identity node stands for a change of encoding. A tensor named
    "a#b" is a piece of "a", and takes its encoding.
    """
    graph = model.graph
    float_nodes = list(graph)
    first = float_nodes[0]
    for weight in unbound_weights(graph):
        name = str(weight.name)
        weight.const_value, weight.dtype = store[name], store[name].dtype
        if name in encodings:
            graph.insert_before(first, _dequantize(weight, _parameters(graph, name, encodings[name])))
        else:
            graph.insert_before(first, _dequantize(weight, _channel_parameters(graph, name, store), axis=1))
    for value in (value for value in graph.inputs if value.dtype == ir.DataType.FLOAT):
        name = str(value.name)
        value.dtype = encodings[name].dtype
        graph.insert_before(first, _dequantize(value, _parameters(graph, name, encodings[name])))
    for node in float_nodes:
        for value in node.outputs:
            name = str(value.name)
            readers = list(value.uses())
            whole = name.partition("#")[0]
            parameters = _parameters(graph, whole, encodings[whole])
            quantized = _quantize(graph, value, parameters)
            if readers or name in float_outputs:
                restore = _restoring_node(quantized, parameters)
                graph.insert_after(_producer(quantized), restore)
                for reader, index in readers:
                    reader.replace_input_with(index, restore.outputs[0])
                if name in float_outputs:
                    quantized.name, restore.outputs[0].name = f"{name}/integer", name
                    _replace_output(graph, value, restore.outputs[0], ir.DataType.FLOAT)
            _replace_output(graph, value, quantized, encodings[whole].dtype)
        if node.op_type == "Identity":
            ir.convenience.replace_all_uses_with(node.outputs, [value for value in node.inputs if value is not None])
            graph.remove(node, safe=True)


def quantize_outputs(model: ir.Model, encodings: Mapping[str, Encoding]) -> None:
    """Make a float graph hand over integers, where a quantized graph reads its outputs."""
    graph = model.graph
    for value in list(graph.outputs):
        name = str(value.name)
        if name in encodings:
            quantized = _quantize(graph, value, _parameters(graph, name, encodings[name]))
            _replace_output(graph, value, quantized, encodings[name].dtype)


def _parameters(graph: ir.Graph, name: str, encoding: Encoding) -> list[ir.Value]:
    return [
        constant_value(graph, f"{name}/scale", encoding.scale),
        constant_value(graph, f"{name}/zero", encoding.zero_point),
    ]


def _channel_parameters(graph: ir.Graph, name: str, store: WeightStore) -> list[ir.Value]:
    scale = constant_value(graph, f"{name}/scale", store[f"{name}/scale"])
    if store[name].dtype != ir.DataType.INT4:
        return [scale]
    # Without a zero point of their own type, the compiler stores 4-bit weights at 8 bits, and does not say so.
    channels = store[name].shape.numpy()[1]
    return [scale, constant_value(graph, f"int4_zeros{channels}", np.zeros(channels, ml_dtypes.int4))]


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _quantize(graph: ir.Graph, value: ir.Value, parameters: list[ir.Value]) -> ir.Value:
    """The integer tensor takes over the name, which is what the graph's callers and the compiler's log use."""
    name, value.name = value.name, f"{value.name}/exact"
    node = ir.node("QuantizeLinear", [value, *parameters], outputs=[ir.Value(name=name)], name=f"{name}/Q")
    graph.insert_after(_producer(value), node)
    return node.outputs[0]


def _restoring_node(value: ir.Value, parameters: list[ir.Value], **attributes: int) -> ir.Node:
    restored = ir.Value(name=f"{value.name}/real")
    return ir.node("DequantizeLinear", [value, *parameters], attributes, outputs=[restored], name=f"{value.name}/DQ")


def _dequantize(value: ir.Value, parameters: list[ir.Value], **attributes: int) -> ir.Node:
    """A node that restores `value` for all that read it now."""
    readers = list(value.uses())
    node = _restoring_node(value, parameters, **attributes)
    for reader, index in readers:
        reader.replace_input_with(index, node.outputs[0])
    return node


def _replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value, dtype: ir.DataType) -> None:
    if old.is_graph_output():
        new.dtype, new.shape = dtype, old.shape
        graph.outputs[graph.outputs.index(old)] = new
