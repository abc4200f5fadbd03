"""Hold an input or output with too many axes as a matrix. Its bytes are the same, so the runtime only relabels it."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import ORIGIN, dims, is_static, name_of, origin, rank
from inlay.rewrite.editor import unique_name


def flatten_edges(graph: ir.Graph, most_axes: int) -> None:
    for value in graph.inputs:
        if rank(value) > most_axes and value.uses() and not value.is_graph_output():
            readers = list(value.uses())
            whole = _reshape(graph, value, dims(value), readers[0].node)
            graph.insert_before(graph[0], whole)
            value.shape = ir.Shape(_flat(value))
            for reader, index in readers:
                reader.replace_input_with(index, whole.outputs[0])
    for index, value in enumerate(list(graph.outputs)):
        if is_static(value) and rank(value) > most_axes and (maker := value.producer()):
            flat = _reshape(graph, value, _flat(value), maker)
            graph.append(flat)
            graph.outputs[index] = flat.outputs[0]
            value.name, flat.outputs[0].name = flat.outputs[0].name, value.name


def _flat(value: ir.Value) -> tuple[int, ...]:
    return math.prod(dims(value)[:-1]), dims(value)[-1]


def _reshape(graph: ir.Graph, value: ir.Value, shape: tuple[int, ...], neighbour: ir.Node) -> ir.Node:
    name = unique_name(graph, f"{name_of(value)}/Reshape")
    sizes = ir.val(unique_name(graph, f"{name}/shape"), const_value=ir.tensor(np.array(shape, np.int64)))
    graph.register_initializer(sizes)
    result = ir.val(unique_name(graph, f"{name}/out"), value.dtype, shape)
    node = ir.node("Reshape", [value, sizes], outputs=[result], name=name)
    node.meta[ORIGIN] = origin(neighbour)
    return node
