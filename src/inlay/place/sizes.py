"""Keep in float32 what is rounded into a tensor's size, such as the durations in a speech synthesizer."""

from __future__ import annotations

import onnx_ir as ir

from inlay.graph.extract import ancestors
from inlay.graph.operators import has_static_shapes, multiply_adds, setting_inputs
from inlay.graph.values import HOST_WORK, operands, origin
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_DECIDES_A_SIZE = Rule(
    "decides_a_size",
    "It serves only a number that is rounded into a tensor's size, where the least error gives another shape.",
    "nothing; or give it a precision in a --recipe",
)
_MOST_WORK = 0.25  # of the NPU's. With more, the model is there to work out that number.


def leave_sizes_to_the_cpu(plan: Plan) -> None:
    graph = plan.graph
    sizes = [value for node in graph if not has_static_shapes(node) for value in _sizes_read_by(node)]
    of_shapes = {value for node in graph if node.op_type == "Shape" for value in node.outputs}
    deciding = {node for node in ancestors(sizes, of_shapes) if not node.meta.get(HOST_WORK)}
    rounded = [node.outputs[0] for node in deciding if node.op_type in ("Ceil", "Floor", "Round")]
    on_npu = [node for node, decision in plan.decisions.items() if decision.precisions]
    serving = ancestors(rounded) - ancestors(list(graph.outputs), set(rounded)) if rounded else set()
    for node in graph:  # and those from the rounding to the size
        if node in deciding and any(value.producer() in serving for value in operands(node)):
            serving.add(node)
    nodes = [node for node in on_npu if node in serving and origin(node) not in plan.requests.by_node]
    if nodes and sum(map(multiply_adds, nodes)) <= _MOST_WORK * sum(map(multiply_adds, on_npu)):
        plan.keep_on_the_cpu(nodes, Objection(_DECIDES_A_SIZE, ""))
        plan.decide()


def _sizes_read_by(node: ir.Node) -> list[ir.Value]:
    return operands(node) if node.op_type in ("ConstantOfShape", "Range") else setting_inputs(node)
