"""Apply the fusions everywhere, and each repair where a rule of the target asks for it."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.graph.operators import has_static_shapes, is_standard
from inlay.graph.values import origin
from inlay.results import Precision
from inlay.rewrite.editor import Change, Rewrite, apply
from inlay.targets import Target
from inlay.targets.rules import objections

FUSIONS = ("no_ops", "norms", "gelu", "pad_into_conv", "affine", "scale_upstream", "equalize")
# A repair's own nodes may need repairs. None needs this many in a row, so the limit only guards against a circle.
_MOST_IN_A_ROW = 8

Wanted = Callable[[ir.Node], Sequence[Precision]]  # none, for a node that is to stay on the CPU


@dataclass
class History:
    counts: Counter[str] = field(default_factory=Counter)
    by_node: dict[str, str] = field(default_factory=dict)  # the first rewrite that replaced each of the user's nodes

    def record(self, name: str, change: Change) -> None:
        self.counts[name] += 1
        for node in change.removed:
            self.by_node.setdefault(origin(node), name)


def fusion(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.fuse.{name}").fuse
    return rewrite


def repair(name: str) -> Rewrite:
    rewrite: Rewrite = importlib.import_module(f"inlay.rewrite.lower.{name}").lower
    return rewrite


def rewrite_for(graph: ir.Graph, target: Target, wanted: Wanted, rounds: int = 2) -> History:
    """Fusions go first, as a repair would hide their patterns; then each works on what the other left."""
    history = History()

    def fusions(node: ir.Node) -> Iterable[str]:
        return FUSIONS if is_standard(node) else ()

    def repairs(node: ir.Node) -> Iterable[str]:
        found = objections(node, target, wanted(node)[-1])  # Given a choice, a node can always take the highest.
        return dict.fromkeys(each.rule.repair for each in found if each.rule.repair)

    def sweep(choose: Callable[[ir.Node], Iterable[str]], find: Callable[[str], Rewrite]) -> None:
        waiting = [(node, 0) for node in reversed(graph)]
        while waiting:
            node, depth = waiting.pop()
            if node.graph is None or depth > _MOST_IN_A_ROW or not wanted(node) or not has_static_shapes(node):
                continue
            for name in choose(node):
                if change := apply(loaded.get(name) or loaded.setdefault(name, find(name)), node):
                    history.record(name, change)
                    waiting.extend((added, depth + 1) for added in reversed(change.added))
                    break

    loaded: dict[str, Rewrite] = {}
    for _ in range(rounds):
        sweep(fusions, fusion)
        sweep(repairs, repair)
    return history
