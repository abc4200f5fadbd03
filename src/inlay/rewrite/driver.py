"""Apply the fusions everywhere, and each repair where a rule of the target asks for it."""

import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.graph.operators import has_static_shapes, is_standard
from inlay.graph.values import KEPT, origin, reads
from inlay.results import Precision, RepairCost
from inlay.rewrite.channels import CHANNEL_MULTIPLE
from inlay.rewrite.editor import Change, Rewrite, apply, work_added
from inlay.rewrite.flat_edges import flatten_edges
from inlay.rewrite.masks import Mask, tame_masks
from inlay.targets.rule import RuleSet

FUSIONS = (
    "narrowing",
    "no_ops",
    "saturated_constants",
    "norms",
    "gelu",
    "pad_into_conv",
    "affine",
    "scale_upstream",
    "clamp_upstream",
    "equalize",
)
# A repair's own nodes may need repairs. None needs this many in a row, so the limit only guards against a circle.
_MOST_IN_A_ROW = 8
_PART_OF = {"narrowing": "pad_channels"}

Wanted = Callable[[ir.Node], Sequence[Precision]]  # none, for a node that is to stay on the CPU


@dataclass
class History:
    counts: Counter[str] = field(default_factory=Counter)
    by_node: dict[str, str] = field(default_factory=dict)  # the first rewrite that replaced each of the user's nodes
    costs: dict[str, RepairCost] = field(default_factory=dict)  # of the repairs
    masks: list[Mask] = field(default_factory=list)  # that were tamed, and that calibration will fit

    def attempt(self, name: str, rewrite: Rewrite, node: ir.Node) -> Change | None:
        graph = node.graph
        assert graph is not None
        before = work_added(graph)
        change = apply(rewrite, node)
        if change:
            name = _PART_OF.get(name, name)
            self.counts[name] += 1
            for removed in change.removed:
                self.by_node.setdefault(origin(removed), name)
            if name not in FUSIONS:
                after = work_added(graph)
                self.costs[name] = self.costs.get(name, RepairCost(0, 0)) + RepairCost(
                    after[0] - before[0], after[1] - before[1]
                )
        return change


def fusion(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.fuse.{name}").fuse
    return rewrite


def repair(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.lower.{name}").lower
    return rewrite


def rewrite_graph(graph: ir.Graph, rules: RuleSet, wanted: Wanted, *, sparingly: bool = False) -> History:
    """All the rewriting of one graph. `sparingly` changes only what could not be written out as it is."""
    history = History()
    flatten_edges(graph, rules.most_axes)
    for node in graph:  # No fusion may join nodes that the recipe tells apart.
        for value in reads(node):
            if (maker := value.producer()) and wanted(maker) != wanted(node):
                value.meta[KEPT] = True
    fuse_and_repair(graph, rules, wanted, history, sparingly=sparingly)
    history.masks = tame_masks(graph)
    if history.masks:
        history.counts["masks"] = len(history.masks)
    fuse_and_repair(graph, rules, wanted, history, rounds=1, sparingly=sparingly)
    return history


def fuse_and_repair(
    graph: ir.Graph, rules: RuleSet, wanted: Wanted, history: History, *, rounds: int = 2, sparingly: bool = False
) -> None:
    """Apply fusions first, as a repair would hide their patterns; then each kind works on what the other left."""
    graph.meta[CHANNEL_MULTIPLE] = rules.channel_multiple

    def fusions(node: ir.Node) -> Iterable[str]:
        return FUSIONS if is_standard(node) and not sparingly else ()

    def repairs(node: ir.Node) -> Iterable[str]:
        found = rules.objections(node, wanted(node)[-1])  # Given a choice, a node can always take the highest.
        broken = (each.rule for each in found if not sparingly or each.rule.effect == "unwritable")
        return dict.fromkeys(rule.repair for rule in broken if rule.repair)

    def sweep(choose: Callable[[ir.Node], Iterable[str]], find: Callable[[str], Rewrite]) -> None:
        waiting = [(node, 0) for node in reversed(graph)]
        while waiting:
            node, depth = waiting.pop()
            if node.graph is None or depth > _MOST_IN_A_ROW or not wanted(node) or not has_static_shapes(node):
                continue
            for name in choose(node):
                if change := history.attempt(name, loaded.get(name) or loaded.setdefault(name, find(name)), node):
                    waiting.extend((added, depth + 1) for added in reversed(change.added))
                    break

    loaded: dict[str, Rewrite] = {}
    sweep(lambda node: repairs(node) if node.op_type == "BatchNormalization" else (), repair)  # for a fusion to fold
    for _ in range(rounds):
        sweep(fusions, fusion)
        sweep(repairs, repair)
