"""Apply the fusions everywhere, and each repair where a rule of the target asks for it."""

import functools
import importlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.graph.operators import has_static_shapes, is_standard
from inlay.graph.values import KEPT, origin, reads
from inlay.results import Precision, RepairCost
from inlay.rewrite.channels import CHANNEL_MULTIPLE
from inlay.rewrite.editor import Change, Rewrite, apply, work_added
from inlay.rewrite.flat_edges import flatten_edges
from inlay.rewrite.masks import Mask, remaining_masks, tame_masks
from inlay.targets.rule import RuleSet

FUSIONS = (
    "narrowing",
    "no_ops",
    "flat_softmax",
    "saturated_constants",
    "norms",
    "gelu",
    "pad_into_conv",
    "colours_into_conv",
    "affine",
    "scale_upstream",
    "clamp_upstream",
    "equalize",
)
# A repair's own nodes may need repairs. None needs this many in a row, so the limit only guards against a circle.
_MOST_IN_A_ROW = 8
# This fusion only carries on the work of a repair, so it is recorded under the repair's name.
_PART_OF = {"narrowing": "pad_channels"}

# This gives the precisions at which a node is to run. There are none for a node that is to stay on the CPU.
WantedPrecisions = Callable[[ir.Node], Sequence[Precision]]


@dataclass
class History:
    """What the rewrites have done to one graph."""

    counts: Counter[str] = field(default_factory=Counter)
    # Each of the user's nodes that was replaced has the name of the first rewrite that did so.
    by_node: dict[str, str] = field(default_factory=dict)
    # Each repair has the work and the weights that it added.
    costs: dict[str, RepairCost] = field(default_factory=dict)
    # Calibration fits the depth of these masks to the scores.
    masks: list[Mask] = field(default_factory=list)

    def attempt(self, name: str, rewrite: Rewrite, node: ir.Node) -> Change | None:
        """Apply the rewrite if it fits the node, and record it."""
        graph = node.graph
        assert graph is not None
        work_before, weights_before = work_added(graph)
        change = apply(rewrite, node)
        if change is None:
            return None

        name = _PART_OF.get(name, name)
        self.counts[name] += 1
        for removed in change.removed:
            self.by_node.setdefault(origin(removed), name)
        if name not in FUSIONS:
            work_after, weights_after = work_added(graph)
            cost = RepairCost(work_after - work_before, weights_after - weights_before)
            self.costs[name] = self.costs.get(name, RepairCost(0, 0)) + cost
        return change


def fusion(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.fuse.{name}").fuse
    return rewrite


def repair(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.lower.{name}").lower
    return rewrite


def rewrite_graph(graph: ir.Graph, rules: RuleSet, wanted: WantedPrecisions, *, sparingly: bool = False) -> History:
    """All the rewriting of one graph. `sparingly` changes only what could not be written out as it is."""
    history = History()
    flatten_edges(graph, rules.most_axes)
    _keep_tensors_between_requests(graph, wanted)
    fuse_and_repair(graph, rules, wanted, history, sparingly=sparingly)
    history.masks = tame_masks(graph)
    if history.masks:
        history.counts["masks"] = len(history.masks)
    fuse_and_repair(graph, rules, wanted, history, rounds=1, sparingly=sparingly)
    history.masks = remaining_masks(history.masks)
    return history


def _keep_tensors_between_requests(graph: ir.Graph, wanted: WantedPrecisions) -> None:
    """No fusion may join nodes that the recipe tells apart."""
    for node in graph:
        for value in reads(node):
            producer = value.producer()
            if producer is not None and wanted(producer) != wanted(node):
                value.meta[KEPT] = True


def fuse_and_repair(
    graph: ir.Graph,
    rules: RuleSet,
    wanted: WantedPrecisions,
    history: History,
    *,
    rounds: int = 2,
    sparingly: bool = False,
) -> None:
    """Apply fusions first, as a repair would hide their patterns; then each kind works on what the other left."""
    graph.meta[CHANNEL_MULTIPLE] = rules.channel_multiple
    all_fusions = {name: fusion(name) for name in FUSIONS}

    def fusions_for(node: ir.Node) -> dict[str, Rewrite]:
        if sparingly or not is_standard(node):
            return {}
        return all_fusions

    repairs_for = functools.partial(_repairs_for, rules=rules, wanted=wanted, sparingly=sparingly)

    def batch_norm_repairs_for(node: ir.Node) -> dict[str, Rewrite]:
        if node.op_type != "BatchNormalization":
            return {}
        return repairs_for(node)

    # A BatchNormalization is repaired before all else, so that a fusion can fold what it becomes.
    _sweep(graph, wanted, history, batch_norm_repairs_for)
    for _ in range(rounds):
        _sweep(graph, wanted, history, fusions_for)
        _sweep(graph, wanted, history, repairs_for)


def repair_again(graph: ir.Graph, rules: RuleSet, wanted: WantedPrecisions, history: History) -> None:
    """Repair the nodes that were added after the rewriting. A fusion might take those apart again."""
    _sweep(graph, wanted, history, functools.partial(_repairs_for, rules=rules, wanted=wanted, sparingly=False))


def _repairs_for(node: ir.Node, rules: RuleSet, wanted: WantedPrecisions, *, sparingly: bool) -> dict[str, Rewrite]:
    # Given a choice, a node can always take the highest precision.
    precision = wanted(node)[-1]
    repairs = {}
    for objection in rules.objections(node, precision):
        rule = objection.rule
        if rule.repair and (not sparingly or rule.effect == "unwritable"):
            repairs[rule.repair] = repair(rule.repair)
    return repairs


def _sweep(
    graph: ir.Graph, wanted: WantedPrecisions, history: History, rewrites_for: Callable[[ir.Node], dict[str, Rewrite]]
) -> None:
    """Apply to each node the first of its rewrites that fits, and then do the same for the nodes that this adds."""
    waiting = [(node, 0) for node in reversed(graph)]
    while waiting:
        node, depth = waiting.pop()
        was_removed = node.graph is None
        if was_removed or depth > _MOST_IN_A_ROW or not wanted(node) or not has_static_shapes(node):
            continue
        for name, rewrite in rewrites_for(node).items():
            change = history.attempt(name, rewrite, node)
            if change is not None:
                for added in reversed(change.added):
                    waiting.append((added, depth + 1))
                break
