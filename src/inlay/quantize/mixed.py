"""Find the runs of nodes that can have the narrower of two precisions, within a budget of noise."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from inlay import progress
from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, is_float, results

RANKING_SAMPLES = 2
# Each split runs the whole model twice, so a large model gets few.
_SPLITS = range(3, 25)
_MULTIPLY_ADDS = 1e10
_MOST_TRIES = 3
# Each change of precision costs a conversion, which narrowing less of the work does not repay.
_LEAST_SHARE = 0.1

Nodes = Collection[ir.Node]


def narrowest_mixture(
    nodes: Sequence[ir.Node], noise: Callable[[Nodes], float], is_enough: Callable[[Nodes], bool], budget: float
) -> set[ir.Node]:
    """The nodes to narrow, if that is worth it. `noise` is what narrowing some adds, on a few samples."""
    affordable = int(_MULTIPLY_ADDS / max(sum(map(multiply_adds, nodes)), 1))
    splits = min(max(affordable, _SPLITS[0]), _SPLITS[-1])
    with progress.step("find the layers that need more bits", splits) as advance:
        groups = _rank(nodes, noise, budget, splits, advance)
        # The groups' noises nearly add up, so the sum picks how many to narrow, and a run has the last word.
        for _ in range(_MOST_TRIES):
            narrowed = set[ir.Node]()
            spent = 0.0
            for added, group in groups:
                if spent + added <= budget:
                    narrowed.update(group)
                    spent += added
            if sum(map(_work, narrowed)) < _LEAST_SHARE * sum(map(_work, nodes)):
                break
            if is_enough(narrowed):
                return narrowed
            budget = spent / 2
    return set()


def _rank(
    nodes: Sequence[ir.Node], noise: Callable[[Nodes], float], budget: float, splits: int, advance: progress.Advance
) -> list[tuple[float, Sequence[ir.Node]]]:
    """Runs of nodes with their noises, cheapest for the work that they save first. The noisiest run is split first."""
    waiting: list[tuple[float, int, int]] = [(-math.inf, 0, len(nodes))]
    done = []
    for _ in range(splits):
        if not waiting or -waiting[0][0] < budget / splits:
            break
        _, start, end = heapq.heappop(waiting)
        for first, last in ((start, (start + end) // 2), ((start + end) // 2, end)):
            if last > first:
                entry = (-noise(set(nodes[first:last])), first, last)
                if last - first > 1:
                    heapq.heappush(waiting, entry)
                else:
                    done.append(entry)
        advance(1)
    groups = [(-negated, nodes[start:end]) for negated, start, end in (*waiting, *done)]
    return sorted(groups, key=lambda group: group[0] / sum(map(_work, group[1])))


def _work(node: ir.Node) -> float:
    """A node's work, roughly in elements: an NPU does some hundreds of multiply-adds in the time that it writes one."""
    return 1 + multiply_adds(node) / 256 + sum(math.prod(dims(value)) for value in results(node) if is_float(value))
