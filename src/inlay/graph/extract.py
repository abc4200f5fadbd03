"""Copy some of a graph's nodes into a model of their own. Weights are shared, not copied."""

from collections.abc import Collection, Sequence

import onnx_ir as ir

from inlay.graph.builder import IR_VERSION
from inlay.graph.values import reads, results


def boundary_inputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """What the nodes read and do not make, constants included."""
    inside = set(nodes)
    return list(dict.fromkeys(value for node in nodes for value in reads(node) if value.producer() not in inside))


def boundary_outputs(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    inside: set[ir.Node] = set(ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=nodes)))
    made = (value for node in nodes for value in results(node))
    return [value for value in made if value.is_graph_output() or not inside.issuperset(value.consumers())]


def extract(nodes: Sequence[ir.Node], name: str, outputs: Sequence[ir.Value] | None = None) -> ir.Model:
    """A model of `nodes`, which are in the graph's order. By default it gives whatever the rest needs of them."""
    graph = nodes[0].graph
    read = boundary_inputs(nodes)
    assert graph is not None
    view = ir.GraphView(
        [value for value in read if value.const_value is None],
        boundary_outputs(nodes) if outputs is None else outputs,
        nodes=nodes,
        initializers=[value for value in read if value.const_value is not None],
        opset_imports=dict(graph.opset_imports),
        name=name,
    )
    return ir.Model(view.clone(), ir_version=IR_VERSION, producer_name="inlay")


def ancestors(values: Sequence[ir.Value], stop_at: Collection[ir.Value] = ()) -> set[ir.Node]:
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        node = value.producer()
        if node is not None and node not in found and value not in stop_at:
            found.add(node)
            waiting.extend(reads(node))
    return found
