"""Keep in float32 what is rounded into a tensor's size, such as the durations in a speech synthesizer."""

from __future__ import annotations

import onnx_ir as ir

from inlay.graph.extract import ancestors
from inlay.graph.operators import has_static_shapes, multiply_adds, setting_inputs
from inlay.graph.values import HOST_WORK, node_outputs, operands, origin
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_DECIDES_A_SIZE = Rule(
    "decides_a_size",
    "It serves only a number that is rounded into a tensor's size, where the least error gives another shape.",
    "nothing; or give it a precision in a --recipe",
)
# If those nodes hold more than this fraction of the NPU's work, the model is there to work out that number.
_MOST_WORK = 0.25


def leave_sizes_to_the_cpu(plan: Plan) -> None:
    serving = _nodes_that_serve_rounded_sizes(plan.graph)
    on_npu = [node for node, decision in plan.decisions.items() if decision.precisions]
    nodes = [node for node in on_npu if node in serving and origin(node) not in plan.requests.by_node]
    if not nodes:
        return
    their_work = sum(map(multiply_adds, nodes))
    all_work = sum(map(multiply_adds, on_npu))
    if their_work <= _MOST_WORK * all_work:
        plan.keep_on_the_cpu(nodes, Objection(_DECIDES_A_SIZE, ""))
        plan.decide()


def _nodes_that_serve_rounded_sizes(graph: ir.Graph) -> set[ir.Node]:
    deciding = _nodes_that_decide_sizes(graph)
    rounded = [node.outputs[0] for node in deciding if node.op_type in ("Ceil", "Floor", "Round")]
    if not rounded:
        return set()

    # Take the nodes up to the rounding, but for those that also reach an output by another way.
    serving_outputs = ancestors(list(graph.outputs), stop_at=set(rounded))
    serving = ancestors(rounded) - serving_outputs
    # Then take those from the rounding to the size.
    for node in graph:
        if node in deciding and any(value.producer() in serving for value in operands(node)):
            serving.add(node)
    return serving


def _nodes_that_decide_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The nodes on whose values a dynamic shape depends. Those that only lend it their own shape do not count."""
    sizes = []
    for node in graph:
        if not has_static_shapes(node):
            sizes += _sizes_read_by(node)
    shape_nodes = [node for node in graph if node.op_type == "Shape"]
    deciding = ancestors(sizes, stop_at=set(node_outputs(shape_nodes)))
    return {node for node in deciding if not node.meta.get(HOST_WORK)}


def _sizes_read_by(node: ir.Node) -> list[ir.Value]:
    if node.op_type in ("ConstantOfShape", "Range"):
        return operands(node)
    return setting_inputs(node)
