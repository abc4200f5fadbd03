"""Leave to the CPU the scraps of work that lie between its stages, such as the arithmetic on a dynamic shape."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, results
from inlay.place.plan import Plan
from inlay.targets.rule import Objection, Rule

_MOST_ELEMENTS = 2**16
# With fewer partitions than this, the round trips are few too.
_FEWEST_PARTITIONS = 4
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


def _is_small(nodes: Sequence[ir.Node]) -> bool:
    """Whether the nodes have no multiply-adds, and write few elements."""
    elements = 0
    for node in nodes:
        if multiply_adds(node):
            return False
        for value in results(node):
            elements += math.prod(dims(value))
    return elements <= _MOST_ELEMENTS
