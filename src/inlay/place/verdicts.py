"""Decide each node's place, from the target's rules, the user's choices and what the compiler has said."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from inlay.graph.operators import MULTIPLIES, has_static_shapes, multiply_adds
from inlay.graph.values import HOST_WORK, name_of, operand, operands, origin, subgraphs
from inlay.results import NodeVerdict, Precision
from inlay.targets.rule import Objection, Rule, RuleSet

_PRODUCTS = (*MULTIPLIES, "Attention", "Einsum", "GRU", "LSTM", "RNN", "FusedConv", "FusedGemm", "FusedMatMul")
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


Refusals = Mapping[tuple[str, Precision], Objection]  # of the compiler or the emulator, by node and precision


def decide(node: ir.Node, rules: RuleSet, wanted: Sequence[Precision], refusals: Refusals | None = None) -> Decision:
    # An output that was folded to a constant is only handed over, and a compiler takes no graph without inputs.
    if node.meta.get(HOST_WORK) or (node.op_type == "Identity" and operand(node).const_value is not None):
        return Decision(())
    if not wanted:
        return Decision((), (Objection(_CHOSEN, ""),))
    found = {
        precision: [each for each in rules.objections(node, precision) if each.rule.effect != "slow"]
        for precision in wanted
    }
    for precision in wanted:
        if refusals and (objection := refusals.get((name_of(node), precision))):
            found[precision].append(objection)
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


class Share(NamedTuple):
    fraction: float
    unsized_nodes: int  # whose multiply-adds only a run can tell. With any, the fraction is an upper limit.


def npu_share(nodes: Iterable[tuple[ir.Node, bool]]) -> Share:
    """The NPU's share of the multiply-adds, or of the nodes if there are none. `nodes` say if each is on the NPU."""
    placed = list(nodes)
    unsized = [each for node, _ in placed for each in _unsized_products(node)]
    listed = [(multiply_adds(node), on_npu) for node, on_npu in placed]
    for node in unsized:  # It uses each of its weights once at least.
        sizes = (value.const_value.size for value in operands(node) if value.const_value is not None)
        listed.append((max(sizes, default=1) or 1, False))
    if not any(work for work, _ in listed):
        listed = [(1, on_npu) for _, on_npu in listed]
    return Share(sum(work for work, on_npu in listed if on_npu) / max(sum(work for work, _ in listed), 1), len(unsized))


def _unsized_products(node: ir.Node) -> list[ir.Node]:
    """The node itself, or those in its branches or its loop, of which nobody knows how often they run."""
    inner = [each for graph in subgraphs(node) for each in ir.traversal.RecursiveGraphIterator(graph)]
    return [each for each in (inner if inner or has_static_shapes(node) else [node]) if each.op_type in _PRODUCTS]
