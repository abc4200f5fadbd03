"""Find the runs of nodes that can have the narrower of two precisions, within a budget of noise."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from inlay import progress
from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, is_float, results

RANKING_SAMPLES = 2
# Each split runs the whole model twice, so a large model gets few.
_FEWEST_SPLITS = 3
_MOST_SPLITS = 24
_MULTIPLY_ADDS = 1e10
_MOST_TRIES = 3
# Each change of precision costs a conversion, which narrowing less of the work does not repay.
_LEAST_SHARE = 0.1

Nodes = Collection[ir.Node]


class _Span(NamedTuple):
    """A run of nodes by its indices. The noise is negated, so that a heap gives the noisiest run first."""

    negated_noise: float
    start: int
    end: int


class _Group(NamedTuple):
    """A run of nodes, and the noise that narrowing them adds."""

    noise: float
    nodes: Sequence[ir.Node]


def narrowest_mixture(
    nodes: Sequence[ir.Node], noise: Callable[[Nodes], float], is_enough: Callable[[Nodes], bool], budget: float
) -> set[ir.Node]:
    """The nodes to narrow, if that is worth it. `noise` is what narrowing some adds, on a few samples."""
    model_multiply_adds = sum(multiply_adds(node) for node in nodes)
    affordable_splits = int(_MULTIPLY_ADDS / max(model_multiply_adds, 1))
    splits = min(max(affordable_splits, _FEWEST_SPLITS), _MOST_SPLITS)
    with progress.step("find the layers that need more bits", splits) as advance:
        groups = _rank(nodes, noise, budget, splits, advance)
        # The groups' noises nearly add up, so the sum picks how many to narrow, and a run has the last word.
        for _ in range(_MOST_TRIES):
            narrowed: set[ir.Node] = set()
            spent = 0.0
            for group in groups:
                if spent + group.noise <= budget:
                    narrowed.update(group.nodes)
                    spent += group.noise
            if _total_work(narrowed) < _LEAST_SHARE * _total_work(nodes):
                break
            if is_enough(narrowed):
                return narrowed
            budget = spent / 2
    return set()


def _rank(
    nodes: Sequence[ir.Node], noise: Callable[[Nodes], float], budget: float, splits: int, advance: progress.Advance
) -> list[_Group]:
    """Runs of nodes with their noises, cheapest for the work that they save first. The noisiest run is split first."""
    splittable = [_Span(-math.inf, 0, len(nodes))]
    single_nodes = []
    for _ in range(splits):
        if not splittable:
            break
        largest_noise = -splittable[0].negated_noise
        if largest_noise < budget / splits:
            break
        noisiest = heapq.heappop(splittable)
        middle = (noisiest.start + noisiest.end) // 2
        for start, end in ((noisiest.start, middle), (middle, noisiest.end)):
            if start == end:
                continue
            half = _Span(-noise(set(nodes[start:end])), start, end)
            if end - start > 1:
                heapq.heappush(splittable, half)
            else:
                single_nodes.append(half)
        advance(1)

    groups = [_Group(-span.negated_noise, nodes[span.start : span.end]) for span in splittable + single_nodes]
    return sorted(groups, key=lambda group: group.noise / _total_work(group.nodes))


def _total_work(nodes: Nodes) -> float:
    return sum(_work(node) for node in nodes)


def _work(node: ir.Node) -> float:
    """A node's work, roughly in elements: an NPU does some hundreds of multiply-adds in the time that it writes one."""
    written = 0
    for value in results(node):
        if is_float(value):
            written += math.prod(dims(value))
    return 1 + multiply_adds(node) / 256 + written
