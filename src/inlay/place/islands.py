"""Leave to the CPU the scraps of work that lie between its stages, such as the arithmetic on a dynamic shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, is_float, operand, origin, reads, results
from inlay.place.plan import Plan
from inlay.place.stages import count_partitions
from inlay.targets.rule import Objection, Rule

_MOST_ELEMENTS = 2**16
# With fewer partitions than this, the round trips are few too.
_FEWEST_PARTITIONS = 4
_DECODING = Rule(
    "decoding",
    "It picks the answer from the network's results, and some of those steps need the CPU.",
    "nothing, as it is little work",
)
_ISLAND = Rule(
    "island",
    "It is among a few small operators between stages of the CPU's, not worth a round trip to the NPU.",
    "nothing; or move the nodes around it to the NPU",
)


def leave_islands_to_the_cpu(plan: Plan) -> None:
    partitions = [stage.nodes for stage in plan.stages() if stage.on_npu]
    if len(partitions) < _FEWEST_PARTITIONS or plan.component.cut_at:
        return
    islands = []
    for nodes in partitions[1:]:
        if _is_small(nodes):
            islands += nodes
    if islands:
        plan.keep_on_the_cpu(islands, Objection(_ISLAND, ""))
        plan.decide()


def leave_decoding_to_the_cpu(plan: Plan) -> None:
    """What follows an ArgMax and has no layer, as where a pose model picks its keypoints from its heat maps.

    If any step of that needs the CPU, all of it runs there, after a single round trip.
    """
    nodes: set[ir.Node] = set()
    for node in plan.graph:
        chooses = node.op_type in ("ArgMax", "ArgMin") and is_float(operand(node))
        if chooses or any(value.producer() in nodes for value in reads(node)):
            nodes.add(node)
    if any(multiply_adds(node) for node in nodes) or count_partitions(plan.stages()) < 2:
        return
    if any(plan.decisions[node].objections for node in nodes):
        free = [node for node in nodes if plan.decisions[node].precisions and origin(node) not in plan.requests.by_node]
        plan.keep_on_the_cpu(free, Objection(_DECODING, ""))
        plan.decide()


def _is_small(nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes have no multiply-adds, and write few elements."""
    elements = 0
    for node in nodes:
        if multiply_adds(node):
            return False
        for value in results(node):
            elements += math.prod(dims(value))
    return elements <= _MOST_ELEMENTS
