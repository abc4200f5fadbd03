"""Join the files of stages, which pass tensors by name, into one model."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import onnx_ir as ir

from inlay.graph.values import dims, name_of, node_outputs

# This is the newest version that every ONNX Runtime with provider plugins reads, and it has the 4-bit types.
_IR_VERSION = 10


def joined(folder: Path, files: Sequence[str], inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """One model of all the stages, to be saved in `folder`.

    An edge is an input or an output of a stage. If some stage holds an edge as a matrix, because it has too many
    axes, it is a matrix here too. Edges keep their names, as a compiled stage finds its tensors by them. Every other
    name gets its stage's number as a prefix.
    """
    stages = [ir.load(folder / file) for file in files]
    edges = _edges_of(stages)
    graph_inputs = [edges[name] for name in inputs if name in edges]
    whole = ir.Graph(graph_inputs, [], nodes=[], name="model")
    functions = {}

    for number, (file, stage) in enumerate(zip(files, stages, strict=True)):
        for graph in (stage.graph, *stage.graph.subgraphs()):
            _prefix_weight_locations(graph, PurePosixPath(file).parent)
        _append_stage(whole, stage.graph, edges, f"{number}/")

        used_domains = {node.domain for node in whole.all_nodes()}
        for domain, version in stage.opset_imports.items():
            if domain in used_domains:
                whole.opset_imports[domain] = max(version, whole.opset_imports.get(domain, 0))
        for function in stage.functions.values():
            functions[function.identifier()] = function

    for name in outputs:
        whole.outputs.append(edges[name])
    return ir.Model(whole, ir_version=_IR_VERSION, producer_name="inlay", functions=list(functions.values()))


def _edges_of(stages: Sequence[ir.Model]) -> dict[str, ir.Value]:
    edges: dict[str, ir.Value] = {}
    for stage in stages:
        for value in (*stage.graph.outputs, *stage.graph.inputs):
            known = edges.get(name_of(value))
            if known is None or _is_matrix_of(value, known):
                edges[name_of(value)] = ir.Value(name=value.name, type=value.type, shape=value.shape)
    return edges


def _is_matrix_of(value: ir.Value, other: ir.Value) -> bool:
    if value.shape is None or other.shape is None:
        return False
    return len(value.shape) == 2 and len(other.shape) > 2


def _prefix_weight_locations(graph: ir.Graph, subfolder: PurePosixPath) -> None:
    """A stage's weights are named relative to its own file, and the joined model lies above that subfolder."""
    for value in graph.initializers.values():
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            location = str(subfolder / tensor.location)
            value.const_value = ir.ExternalTensor(
                location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=name_of(value)
            )


def _append_stage(whole: ir.Graph, stage: ir.Graph, edges: dict[str, ir.Value], prefix: str) -> None:
    """Move the stage's nodes and weights to the end of `whole`, and record its outputs in `edges`."""
    own_edges = {value: edges[name_of(value)] for value in (*stage.inputs, *stage.outputs)}
    inputs = list(stage.inputs)
    outputs = [value for value in stage.outputs if value not in stage.inputs]
    weights = list(stage.initializers.values())
    stage.outputs.clear()
    stage.inputs.clear()
    stage.initializers.clear()

    for value in {*weights, *inputs, *_inner_values(stage)}:
        if value.name:
            value.name = prefix + value.name
    for node in stage.all_nodes():
        # The name of an EPContext node is the name of its graph in the compiled binary.
        if node.name and node.op_type != "EPContext":
            node.name = prefix + node.name
    nodes = list(stage)
    for node in nodes:
        stage.remove(node)

    for value in weights:
        whole.register_initializer(value)
    for value in inputs:
        source = own_edges[value]
        if _is_matrix_of(source, value):
            source = _reshape(whole, source, value)
        value.replace_all_uses_with(source)
    whole.extend(nodes)
    for value in outputs:
        edge = own_edges[value]
        edges[name_of(edge)] = _as_edge(whole, value, edge)


def _as_edge(whole: ir.Graph, output: ir.Value, edge: ir.Value) -> ir.Value:
    """A stage's output, with the edge's name, type and shape."""
    if _is_matrix_of(edge, output):
        output = _reshape(whole, output, edge)
    if output.producer() is None:
        # The output is a constant, which needs a node to give it.
        identity = ir.node("Identity", [output])
        whole.append(identity)
        output = identity.outputs[0]
    output.name = edge.name
    output.type = edge.type
    output.shape = edge.shape
    return output


def _inner_values(stage: ir.Graph) -> list[ir.Value]:
    values = node_outputs(stage.all_nodes())
    for graph in stage.subgraphs():
        values.extend(graph.inputs)
        values.extend(graph.initializers.values())
    return values


def _reshape(whole: ir.Graph, value: ir.Value, like: ir.Value) -> ir.Value:
    name = f"{like.name}/shaped{len(whole)}"
    sizes = ir.Value(name=f"{name}/sizes", const_value=ir.tensor(np.array(dims(like), np.int64)))
    whole.register_initializer(sizes)
    result = ir.Value(name=name, type=like.type, shape=like.shape)
    whole.append(ir.node("Reshape", [value, sizes], outputs=[result], name=name))
    return result
