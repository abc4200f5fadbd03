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
_FEWEST_PARTITIONS = 4  # With fewer, the round trips are few too.
_ISLAND = Rule(
    "island",
    "It is among a few small operators between stages of the CPU's, not worth a round trip to the NPU.",
    "nothing; or move the nodes around it to the NPU",
)


def leave_islands_to_the_cpu(plan: Plan) -> None:
    partitions = [stage.nodes for stage in plan.stages() if stage.on_npu]
    islands = [node for nodes in partitions[1:] if _is_small(nodes) for node in nodes]
    if len(partitions) >= _FEWEST_PARTITIONS and islands and not plan.component.cut_at:
        plan.keep_on_the_cpu(islands, Objection(_ISLAND, ""))
        plan.decide()


def _is_small(nodes: Sequence[ir.Node]) -> bool:
    written = sum(math.prod(dims(value)) for node in nodes for value in results(node))
    return written <= _MOST_ELEMENTS and not any(map(multiply_adds, nodes))
