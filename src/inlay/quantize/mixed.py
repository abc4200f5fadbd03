"""Give the wider of two precisions to the few nodes that need it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from inlay import progress
from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, is_float, is_static, results
from inlay.place.plan import Plan
from inlay.quantize.harm import Harm
from inlay.quantize.trials import Trials, WidthTrial

_MOST_TRIES = 5
# Each change of precision costs a conversion, which a mixture with more of its work wide does not repay.
_MOST_WIDE = 0.9
# A try aims at this share of the loss that is allowed, as the harms add up only roughly.
_AIM = 0.9

Nodes = Collection[ir.Node]


def narrowest_mixture(
    harms: Sequence[Harm],
    widened: Callable[[Nodes], Plan],
    trials: Trials,
    narrow: WidthTrial,
    wide: WidthTrial,
) -> WidthTrial | None:
    """The mixture with the least wide work that is accurate enough, if one is worth it.

    The harms that are cheapest to avoid come first. Their sum says how many to avoid, and a run has the last word.
    """
    in_order = sorted(harms, key=lambda harm: harm.loss / _total_work(harm.nodes), reverse=True)
    most_work = _MOST_WIDE * _total_work(narrow.plan.graph)
    # So many harms are known to be too few to avoid, and so many to be enough or too costly.
    too_few = 0
    enough = len(in_order)
    while enough and _total_work(_nodes_of(in_order[: enough - 1])) > most_work:
        enough -= 1

    best = None
    count = 0
    last = narrow
    with progress.step("try mixtures", _MOST_TRIES) as advance:
        for _ in range(_MOST_TRIES):
            if enough - too_few < 2:
                break
            count = _count_to_avoid(in_order, _remaining(in_order, count) * _scope(last, wide, trials.allowed_loss))
            if best is None and count >= enough:
                break
            count = min(max(count, too_few + 1), enough - 1)
            last = trials.run(widened(_nodes_of(in_order[:count])))
            if last.is_enough:
                best = last
                enough = count
            else:
                too_few = count
            advance(1)
    return best


def _scope(last: WidthTrial, wide: WidthTrial, most_loss: float) -> float:
    """The factor by which the next try may lose more than the last, or must lose less."""
    if not last.is_enough and last.loss <= most_loss:  # Its verdict was at fault, and not its loss.
        return 0.75
    return _AIM * (most_loss - wide.loss) / max(last.loss - wide.loss, wide.loss)


def _remaining(in_order: Sequence[Harm], avoided: int) -> float:
    return sum(harm.loss for harm in in_order[avoided:])


def _count_to_avoid(in_order: Sequence[Harm], allowed: float) -> int:
    count = 0
    while count < len(in_order) and _remaining(in_order, count) > allowed:
        count += 1
    return count


def _nodes_of(harms: Sequence[Harm]) -> set[ir.Node]:
    nodes: set[ir.Node] = set()
    for harm in harms:
        nodes.update(harm.nodes)
    return nodes


def _total_work(nodes: Nodes) -> float:
    return max(math.fsum(_work(node) for node in nodes), 1)


def _work(node: ir.Node) -> float:
    """A node's work, roughly in elements: an NPU does some hundreds of multiply-adds in the time that it writes one."""
    written = 0
    for value in results(node):
        if is_float(value) and is_static(value):  # What has no fixed size is the CPU's.
            written += math.prod(dims(value))
    return 1 + multiply_adds(node) / 256 + written
