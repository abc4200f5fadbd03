"""Apply the fusions everywhere, and each repair where a rule of the target asks for it."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.graph.operators import has_static_shapes, is_standard
from inlay.graph.values import origin
from inlay.results import Cost, Precision
from inlay.rewrite.channels import CHANNEL_MULTIPLE
from inlay.rewrite.editor import Change, Rewrite, apply, work_added
from inlay.targets import Chip, Neutron
from inlay.targets.rules import objections

FUSIONS = (
    "narrowing",
    "no_ops",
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
    costs: dict[str, Cost] = field(default_factory=dict)  # of the repairs

    def attempt(self, name: str, rewrite: Rewrite, node: ir.Node) -> Change | None:
        graph = node.graph
        assert graph is not None
        before, change = work_added(graph), apply(rewrite, node)
        if change:
            name = _PART_OF.get(name, name)
            self.counts[name] += 1
            for removed in change.removed:
                self.by_node.setdefault(origin(removed), name)
            if name not in FUSIONS:
                after = work_added(graph)
                self.costs[name] = self.costs.get(name, Cost(0, 0)) + Cost(after[0] - before[0], after[1] - before[1])
        return change


def fusion(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.fuse.{name}").fuse
    return rewrite


def repair(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.lower.{name}").lower
    return rewrite


def rewrite_for(
    graph: ir.Graph, target: Chip, wanted: Wanted, history: History, *, rounds: int = 2, sparingly: bool = False
) -> None:
    """Fusions go first, as a repair would hide their patterns; then each works on what the other left.

    `sparingly` changes only what could not be written out as it is.
    """
    graph.meta[CHANNEL_MULTIPLE] = target.num_macs if isinstance(target, Neutron) and not target.has_new_flow else 1

    def fusions(node: ir.Node) -> Iterable[str]:
        return FUSIONS if is_standard(node) and not sparingly else ()

    def repairs(node: ir.Node) -> Iterable[str]:
        found = objections(node, target, wanted(node)[-1])  # Given a choice, a node can always take the highest.
        rules = (each.rule for each in found if not sparingly or each.rule.effect == "unwritable")
        return dict.fromkeys(rule.repair for rule in rules if rule.repair)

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
