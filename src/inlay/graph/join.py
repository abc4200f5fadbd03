"""Join the files of stages, which pass tensors by name, into one model."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import onnx_ir as ir

from inlay.graph.values import dims, name_of

_IR_VERSION = 10  # the newest that every ONNX Runtime with provider plugins reads, and enough for 4-bit types


def joined(folder: Path, files: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """A model to save in `folder`. An edge that some stage holds as a matrix, for having too many axes, is one there.

    Edges keep their names, as a compiled stage finds its tensors by them. All else gets its stage's number.
    """
    stages = [ir.load(folder / file) for file in files]
    edges: dict[str, ir.Value] = {}
    for value in (value for stage in stages for value in (*stage.graph.outputs, *stage.graph.inputs)):
        known = edges.get(name_of(value))
        if known is None or _is_matrix_of(value, known):
            edges[name_of(value)] = ir.Value(name=value.name, type=value.type, shape=value.shape)

    whole = ir.Graph([edges[name] for name in inputs if name in edges], [], nodes=[], name="model")
    for number, (file, stage) in enumerate(zip(files, stages, strict=True)):
        for graph in (stage.graph, *stage.graph.subgraphs()):
            _find_weights_from_above(graph, PurePosixPath(file).parent)
        _append(whole, stage.graph, edges, f"{number}/")
        for domain in {node.domain for node in whole.all_nodes()} & stage.opset_imports.keys():
            whole.opset_imports[domain] = max(stage.opset_imports[domain], whole.opset_imports.get(domain, 0))
    whole.outputs.extend(edges[name] for name in outputs)
    functions = {function.identifier(): function for stage in stages for function in stage.functions.values()}
    return ir.Model(whole, ir_version=_IR_VERSION, producer_name="inlay", functions=list(functions.values()))


def _is_matrix_of(value: ir.Value, other: ir.Value) -> bool:
    return value.shape is not None and other.shape is not None and len(value.shape) == 2 < len(other.shape)


def _find_weights_from_above(graph: ir.Graph, subfolder: PurePosixPath) -> None:
    for value in graph.initializers.values():
        if isinstance(held := value.const_value, ir.ExternalTensor):
            location = str(subfolder / held.location)
            value.const_value = ir.ExternalTensor(
                location, held.offset, held.length, held.dtype, shape=held.shape, name=name_of(value)
            )


def _append(whole: ir.Graph, stage: ir.Graph, edges: dict[str, ir.Value], prefix: str) -> None:
    own_edges = {value: edges[name_of(value)] for value in (*stage.inputs, *stage.outputs)}
    inputs, outputs = list(stage.inputs), [value for value in stage.outputs if value not in stage.inputs]
    weights = list(stage.initializers.values())
    stage.outputs.clear()
    stage.inputs.clear()
    stage.initializers.clear()
    for value in {*weights, *inputs, *_inner_values(stage)}:
        value.name = value.name and prefix + value.name
    for node in stage.all_nodes():
        if node.op_type != "EPContext":  # whose name is its graph's in the binary
            node.name = node.name and prefix + node.name
    nodes = list(stage)
    for node in nodes:
        stage.remove(node)

    for value in weights:
        whole.register_initializer(value)
    for value in inputs:
        edge = own_edges[value]
        value.replace_all_uses_with(_reshape(whole, edge, value) if _is_matrix_of(edge, value) else edge)
    whole.extend(nodes)
    for value in outputs:
        edge = own_edges[value]
        result = _reshape(whole, value, edge) if _is_matrix_of(edge, value) else value
        if result.producer() is None:  # a constant
            whole.append(ir.node("Identity", [result]))
            result = whole[-1].outputs[0]
        result.name, result.type, result.shape = edge.name, edge.type, edge.shape
        edges[name_of(edge)] = result


def _inner_values(stage: ir.Graph) -> Iterator[ir.Value]:
    yield from (value for node in stage.all_nodes() for value in node.outputs)
    for graph in stage.subgraphs():
        yield from itertools.chain(graph.inputs, list(graph.initializers.values()))


def _reshape(whole: ir.Graph, value: ir.Value, like: ir.Value) -> ir.Value:
    name = f"{like.name}/shaped{len(whole)}"
    sizes = ir.Value(name=f"{name}/sizes", const_value=ir.tensor(np.array(dims(like), np.int64)))
    whole.register_initializer(sizes)
    result = ir.Value(name=name, type=like.type, shape=like.shape)
    whole.append(ir.node("Reshape", [value, sizes], outputs=[result], name=name))
    return result
