"""Copy some of a graph's nodes into a model of their own. Weights are shared, not copied."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from inlay.graph.builder import IR_VERSION
from inlay.graph.values import reads, results


def boundary_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The tensors that the nodes read and do not make, constants included."""
    inside = set(nodes)
    inputs = []
    for node in nodes:
        for value in reads(node):
            if value.producer() not in inside:
                inputs.append(value)
    return list(dict.fromkeys(inputs))


def boundary_outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """The tensors that the nodes make for other nodes, or as outputs of the graph."""
    inside: set[ir.Node] = set(ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=nodes)))
    outputs = []
    for node in nodes:
        for value in results(node):
            if value.is_graph_output() or not inside.issuperset(value.consumers()):
                outputs.append(value)
    return outputs


def extract(nodes: Sequence[ir.Node], name: str, outputs: Sequence[ir.Value] | None = None) -> ir.Model:
    """A model of `nodes`, which are in the graph's order. By default it gives whatever the rest needs of them."""
    graph = nodes[0].graph
    assert graph is not None
    if outputs is None:
        outputs = boundary_outputs(nodes)

    inputs = []
    initializers = []
    for value in boundary_inputs(nodes):
        if value.const_value is None:
            inputs.append(value)
        else:
            initializers.append(value)

    opsets = dict(graph.opset_imports)
    view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=initializers, opset_imports=opsets, name=name)
    return ir.Model(view.clone(), ir_version=IR_VERSION, producer_name="inlay")


def ancestors(values: Sequence[ir.Value], stop_at: Collection[ir.Value] = ()) -> set[ir.Node]:
    """The nodes on which the values depend. The search does not go past the tensors in `stop_at`."""
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is not None and node not in found and value not in stop_at:
            found.add(node)
            waiting.extend(reads(node))
    return found
