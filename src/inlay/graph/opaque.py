"""Let ONNX Runtime run a graph that has opaque nodes, by feeding it their results."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import is_passed_through, name_of

_GIVEN = "/given"


class Completer:
    """Adds to a sample what the opaque nodes make of it, keeping their state from call to call. This one has none."""

    def __call__(self, sample: Mapping[str, Array]) -> dict[str, Array]:
        return dict(sample)

    def reset(self) -> None:
        """Clear that state."""


def opaque_results(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph if is_passed_through(node) for value in node.outputs]


def fed_name(tensor: str) -> str:
    return tensor + _GIVEN


def with_results_as_inputs(model: ir.Model, fed: Collection[str]) -> ir.Model:
    """A copy without opaque nodes, in which those of their results that are `fed` come from inputs. No other node may
    read the rest, and they are no outputs any more."""
    model = model.clone()
    graph = model.graph
    for node in reversed([node for node in graph if is_passed_through(node)]):
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        for value in node.outputs:
            if value.name in fed:
                given = ir.Value(name=fed_name(name_of(value)), type=value.type, shape=value.shape)
                copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
                graph.inputs.append(given)
                graph.insert_before(node, ir.node("Identity", [given], outputs=[copy], name=node.name and given.name))
                value.replace_all_uses_with(copy, replace_graph_outputs=True)
            elif value.is_graph_output():
                graph.outputs.remove(value)
        graph.remove(node)
    return model
