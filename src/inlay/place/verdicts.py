"""Decide each node's place, from the target's rules, the user's choices and what the compiler has said."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from inlay.graph.operators import multiply_adds
from inlay.graph.values import name_of, origin
from inlay.results import NodeVerdict, Precision
from inlay.targets.rule import Objection, Rule, RuleSet

_CHOSEN = Rule("recipe", "The recipe keeps it on the CPU.", "remove its [[nodes]] entry to let it run on the NPU")


@dataclass(frozen=True)
class PrecisionRequests:
    """The precisions at which each node is to run on the NPU: none, for one that is to stay on the CPU."""

    default: tuple[Precision, ...]  # several, where the build is still to choose
    by_node: Mapping[str, Precision | Literal["cpu"]] = field(default_factory=dict)  # by the user's names
    pinned: Mapping[str, Precision] = field(default_factory=dict)  # by the names after rewriting

    @property
    def mentioned(self) -> set[str]:
        return {request for request in (*self.default, *self.by_node.values()) if request != "cpu"}

    def __call__(self, node: ir.Node) -> tuple[Precision, ...]:
        request = self.by_node.get(origin(node)) or self.pinned.get(name_of(node))
        if request is None:
            return self.default
        return () if request == "cpu" else (request,)


@dataclass(frozen=True)
class Decision:
    precisions: tuple[Precision, ...]  # at which the NPU takes the node
    objections: tuple[Objection, ...] = ()  # if there is none

    def verdict(self, node: ir.Node, op: str | None = None, repair: str | None = None) -> NodeVerdict:
        """The decision as it is reported, under the name of the user's node."""
        if self.precisions:
            return NodeVerdict(origin(node), op or node.op_type, "npu")
        rule = self.objections[0].rule
        reason = " ".join(map(str, self.objections))
        return NodeVerdict(origin(node), op or node.op_type, "cpu", reason, rule.advice, rule.name, repair)


Refusals = Mapping[tuple[str, Precision], str]  # the compiler's words, by node and precision


def decide(node: ir.Node, rules: RuleSet, wanted: Sequence[Precision], refusals: Refusals | None = None) -> Decision:
    if not wanted:
        return Decision((), (Objection(_CHOSEN, ""),))
    found = {
        precision: [each for each in rules.objections(node, precision) if each.rule.effect != "slow"]
        for precision in wanted
    }
    for precision in wanted:
        if refusals and (words := refusals.get((name_of(node), precision))):
            refused = Rule(
                "compiler", f"{rules.compiler} does not take it, though no rule says so.", "please report it"
            )
            found[precision].append(Objection(refused, words))
    taken = tuple(precision for precision in wanted if not found[precision])
    return Decision(taken, () if taken else tuple(found[wanted[-1]]))


def decide_all(
    graph: ir.Graph, rules: RuleSet, requests: PrecisionRequests, refusals: Refusals
) -> dict[ir.Node, Decision]:
    """Decide every node. One that the NPU will not run at the requested precision gets a higher one, if that helps."""
    decisions = {}
    for node in graph:
        wanted = requests(node)
        decisions[node] = decide(node, rules, wanted, refusals)
        higher: tuple[Precision, ...] = ("w8a16", "fp16") if wanted == ("w8a8",) else ("fp16",) if wanted else ()
        for precision in higher:
            if not decisions[node].precisions and (other := decide(node, rules, [precision], refusals)).precisions:
                decisions[node] = other
    return decisions


def npu_share(nodes: Iterable[tuple[ir.Node, bool]]) -> float:
    """The NPU's share of the multiply-adds, or of the nodes if there are none. `nodes` say if each is on the NPU."""
    listed = [(multiply_adds(node), on_npu) for node, on_npu in nodes]
    if not any(work for work, _ in listed):
        listed = [(1, on_npu) for _, on_npu in listed]
    return sum(work for work, on_npu in listed if on_npu) / max(sum(work for work, _ in listed), 1)
