"""Decide each node's place, from the target's rules, the user's choices and what the compiler has said."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import onnx_ir as ir

from inlay.graph.operators import MULTIPLIES, has_static_shapes, multiply_adds
from inlay.graph.values import HOST_WORK, POSTPROCESSES, name_of, operand, operands, origin, subgraphs
from inlay.results import NodeVerdict, Precision
from inlay.targets.rule import Objection, Rule, RuleSet

_PRODUCTS = (*MULTIPLIES, "Attention", "Einsum", "GRU", "LSTM", "RNN", "FusedConv", "FusedGemm", "FusedMatMul")
_CHOSEN = Rule("recipe", "The recipe keeps it on the CPU.", "remove its [[nodes]] entry to let it run on the NPU")
_POSTPROCESSING = Rule(
    "postprocessing", "It decodes boxes, and suppresses them one by one.", "nothing, as it is little work"
)


@dataclass(frozen=True)
class PrecisionRequests:
    """The precisions at which each node is to run on the NPU: none, for one that is to stay on the CPU."""

    # There are several where the build is still to choose.
    default: tuple[Precision, ...]
    # These are by the names of the user's nodes.
    by_node: Mapping[str, Precision | Literal["cpu"]] = field(default_factory=dict)
    # These are by the names that the nodes have after rewriting.
    pinned: Mapping[str, Precision] = field(default_factory=dict)

    @property
    def mentioned(self) -> set[str]:
        return {request for request in (*self.default, *self.by_node.values()) if request != "cpu"}

    def __call__(self, node: ir.Node) -> tuple[Precision, ...]:
        if node.meta.get(POSTPROCESSES):
            return ()
        request = self.by_node.get(origin(node)) or self.pinned.get(name_of(node))
        if request is None:
            return self.default
        if request == "cpu":
            return ()
        return (request,)


@dataclass(frozen=True)
class Decision:
    """The precisions at which the NPU takes a node, or the objections if it takes it at none."""

    precisions: tuple[Precision, ...]
    objections: tuple[Objection, ...] = ()

    def verdict(self, node: ir.Node, op: str | None = None, repair: str | None = None) -> NodeVerdict:
        """The decision as it is reported, under the name of the user's node."""
        op = op or node.op_type
        if self.precisions:
            return NodeVerdict(origin(node), op, "npu")
        rule = self.objections[0].rule
        reason = " ".join(map(str, self.objections))
        return NodeVerdict(origin(node), op, "cpu", reason, rule.advice, rule.name, repair)


# These are what the compiler or the emulator has said, by the name of the node and the precision.
Refusals = Mapping[tuple[str, Precision], Objection]


def decide(node: ir.Node, rules: RuleSet, wanted: Sequence[Precision], refusals: Refusals | None = None) -> Decision:
    # An output that was folded to a constant is only handed over, and a compiler takes no graph without inputs.
    gives_a_constant = node.op_type == "Identity" and operand(node).const_value is not None
    if node.meta.get(HOST_WORK) or gives_a_constant:
        return Decision(())
    if node.meta.get(POSTPROCESSES):
        return Decision((), (Objection(_POSTPROCESSING, ""),))
    if not wanted:
        return Decision((), (Objection(_CHOSEN, ""),))

    taken = []
    for precision in wanted:
        objections = _objections(node, rules, precision, refusals or {})
        if not objections:
            taken.append(precision)
    if taken:
        return Decision(tuple(taken))
    # The objections that are reported are those to the last precision, which is the highest.
    return Decision((), tuple(objections))


def _objections(node: ir.Node, rules: RuleSet, precision: Precision, refusals: Refusals) -> list[Objection]:
    """What keeps the node off the NPU at this precision. Being slow there does not."""
    objections = [objection for objection in rules.objections(node, precision) if objection.rule.effect != "slow"]
    refusal = refusals.get((name_of(node), precision))
    if refusal is not None:
        objections.append(refusal)
    return objections


def decide_all(
    graph: ir.Graph, rules: RuleSet, requests: PrecisionRequests, refusals: Refusals
) -> dict[ir.Node, Decision]:
    """Decide every node. One that the NPU will not run at the requested precision gets a higher one, if that helps."""
    decisions = {}
    for node in graph:
        wanted = requests(node)
        decisions[node] = decide(node, rules, wanted, refusals)
        if decisions[node].precisions:
            continue
        for precision in _higher_precisions(wanted):
            raised = decide(node, rules, [precision], refusals)
            if raised.precisions:
                decisions[node] = raised
                break
    return decisions


def _higher_precisions(wanted: tuple[Precision, ...]) -> tuple[Precision, ...]:
    if not wanted:
        return ()
    if wanted == ("w8a8",):
        return ("w8a16", "fp16")
    return ("fp16",)


def nodes_on_npu(decisions: Mapping[ir.Node, Decision]) -> set[ir.Node]:
    return {node for node, decision in decisions.items() if decision.precisions}


class Share(NamedTuple):
    fraction: float
    # Only a run can tell the multiply-adds of these nodes. If there are any, the fraction is an upper limit.
    unsized_nodes: int


def npu_share(nodes: Iterable[tuple[ir.Node, bool]]) -> Share:
    """The NPU's share of the multiply-adds, or of the nodes if there are none. `nodes` say if each is on the NPU."""
    node_count = 0
    npu_node_count = 0
    unsized_count = 0
    work = 0
    npu_work = 0
    for node, is_on_npu in nodes:
        own_work = multiply_adds(node)
        node_count += 1
        work += own_work
        if is_on_npu:
            npu_node_count += 1
            npu_work += own_work
        for product in _unsized_products(node):
            unsized_count += 1
            work += _least_multiply_adds(product)

    if work:
        return Share(npu_work / work, unsized_count)
    return Share(npu_node_count / max(node_count, 1), unsized_count)


def _unsized_products(node: ir.Node) -> list[ir.Node]:
    """The node itself, or those in its branches or its loop, of which nobody knows how often they run."""
    unsized: list[ir.Node] = []
    for graph in subgraphs(node):
        unsized.extend(ir.traversal.RecursiveGraphIterator(graph))
    if not unsized and not has_static_shapes(node):
        unsized.append(node)
    return [candidate for candidate in unsized if candidate.op_type in _PRODUCTS]


def _least_multiply_adds(product: ir.Node) -> int:
    """A product uses each of its weights at least once."""
    least = 1
    for value in operands(product):
        if value.const_value is not None:
            least = max(least, value.const_value.size)
    return least
