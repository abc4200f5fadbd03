"""Hold an input or output with too many axes as a matrix. Its bytes are the same, so the runtime only relabels it."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import ORIGIN, dims, is_static, name_of, origin, rank
from inlay.rewrite.editor import unique_name


def flatten_edges(graph: ir.Graph, most_axes: int) -> None:
    for value in graph.inputs:
        if rank(value) > most_axes and value.uses() and not value.is_graph_output():
            _flatten_input(graph, value)
    for index, value in enumerate(list(graph.outputs)):
        producer = value.producer()
        if is_static(value) and rank(value) > most_axes and producer is not None:
            _flatten_output(graph, index, producer)


def _flatten_input(graph: ir.Graph, value: ir.Value) -> None:
    readers = list(value.uses())
    restore = _reshape(graph, value, dims(value), readers[0].node)
    graph.insert_before(graph[0], restore)
    value.shape = ir.Shape(_matrix_shape(value))
    for reader, index in readers:
        reader.replace_input_with(index, restore.outputs[0])


def _flatten_output(graph: ir.Graph, index: int, producer: ir.Node) -> None:
    value = graph.outputs[index]
    flatten = _reshape(graph, value, _matrix_shape(value), producer)
    graph.append(flatten)
    matrix = flatten.outputs[0]
    graph.outputs[index] = matrix
    value.name, matrix.name = matrix.name, value.name


def _matrix_shape(value: ir.Value) -> tuple[int, ...]:
    shape = dims(value)
    return math.prod(shape[:-1]), shape[-1]


def _reshape(graph: ir.Graph, value: ir.Value, shape: tuple[int, ...], neighbour: ir.Node) -> ir.Node:
    name = unique_name(graph, f"{name_of(value)}/Reshape")
    sizes = ir.val(unique_name(graph, f"{name}/shape"), const_value=ir.tensor(np.array(shape, np.int64)))
    graph.register_initializer(sizes)
    result = ir.val(unique_name(graph, f"{name}/out"), value.dtype, shape)
    node = ir.node("Reshape", [value, sizes], outputs=[result], name=name)
    node.meta[ORIGIN] = origin(neighbour)
    return node
