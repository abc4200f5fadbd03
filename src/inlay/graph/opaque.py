"""Let ONNX Runtime run a graph that has opaque nodes, by feeding it their results."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import is_passed_through, name_of, node_outputs

_GIVEN = "/given"


class Completer:
    """Adds to a sample what the opaque nodes make of it, keeping their state from call to call. This one has none."""

    def __call__(self, sample: Mapping[str, Array]) -> dict[str, Array]:
        return dict(sample)

    def reset(self) -> None:
        """Clear that state."""


def _opaque_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if is_passed_through(node)]


def opaque_results(graph: ir.Graph) -> list[ir.Value]:
    return node_outputs(_opaque_nodes(graph))


def fed_name(tensor: str) -> str:
    return tensor + _GIVEN


def with_results_as_inputs(model: ir.Model, fed: Collection[str]) -> ir.Model:
    """A copy of the model without opaque nodes, in which those of their results that are `fed` come from inputs.

    No other node may read the rest of their results, and those are dropped from the graph's outputs.
    """
    model = model.clone()
    graph = model.graph
    for node in reversed(_opaque_nodes(graph)):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        for value in node.outputs:
            if value.name in fed:
                _feed_from_an_input(graph, node, value)
            elif value.is_graph_output():
                graph.outputs.remove(value)
        graph.remove(node)
    return model


def _feed_from_an_input(graph: ir.Graph, node: ir.Node, result: ir.Value) -> None:
    given = ir.Value(name=fed_name(name_of(result)), type=result.type, shape=result.shape)
    copy = ir.Value(name=result.name, type=result.type, shape=result.shape)
    identity = ir.node("Identity", [given], outputs=[copy])
    if node.name:
        identity.name = given.name
    graph.inputs.append(given)
    graph.insert_before(node, identity)
    result.replace_all_uses_with(copy, replace_graph_outputs=True)
