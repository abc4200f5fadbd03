"""Group a graph's nodes into stages that run one after the other, with as few on the NPU as there can be."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from inlay.graph.values import reads


@dataclass(frozen=True)
class Stage:
    on_npu: bool
    nodes: list[ir.Node]


def split_into_stages(graph: ir.Graph, on_npu: Collection[ir.Node], cut_at: Collection[str] = ()) -> list[Stage]:
    """Stages alternate, the CPU's first, and each node joins the earliest that has all that it reads."""
    levels: dict[ir.Node | None, int] = {}
    for node in graph:
        earliest = max((levels.get(value.producer(), 0) + (value.name in cut_at) for value in reads(node)), default=0)
        levels[node] = earliest + (earliest % 2 != (node in on_npu))
    stages = {level: Stage(bool(level % 2), []) for level in sorted(set(levels.values()))}
    for node in graph:
        stages[levels[node]].nodes.append(node)
    return list(stages.values())


def count_partitions(stages: Collection[Stage]) -> int:
    return sum(stage.on_npu for stage in stages)
