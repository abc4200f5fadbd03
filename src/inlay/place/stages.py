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
    # A level is the number of a stage. The even ones are on the CPU, and the odd ones on the NPU.
    levels: dict[ir.Node | None, int] = {}
    nodes_by_level: dict[int, list[ir.Node]] = {}
    for node in graph:
        level = 0
        for value in reads(node):
            available_at = levels.get(value.producer(), 0)
            if value.name in cut_at:
                available_at += 1
            level = max(level, available_at)
        if _is_on_npu(level) != (node in on_npu):
            level += 1
        levels[node] = level
        nodes_by_level.setdefault(level, []).append(node)
    return [Stage(_is_on_npu(level), nodes_by_level[level]) for level in sorted(nodes_by_level)]


def _is_on_npu(level: int) -> bool:
    return level % 2 == 1


def count_partitions(stages: Collection[Stage]) -> int:
    return sum(stage.on_npu for stage in stages)
