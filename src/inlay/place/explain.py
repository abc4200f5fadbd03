"""Explain where each of the user's nodes runs as the model stands, and where it will after a build."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from inlay.graph.values import name_of, origin, reads
from inlay.place.plan import Plan
from inlay.place.stages import count_partitions, split_into_stages
from inlay.place.verdicts import Decision, PrecisionRequests, decide, npu_share
from inlay.program import Component
from inlay.results import CheckResult, GraphEstimate, NodeVerdict, Outlook, Placement, Reason
from inlay.targets.rule import Rule, RuleSet


@dataclass(frozen=True)
class Forecast:
    """What a back end can say of a planned component with no data."""

    asked_compiler: bool
    placement: Placement | None = None  # where the compiler places nodes by itself, and not as the plan does
    estimate: GraphEstimate | None = None
    warnings: Sequence[str] = ()


class Explanation:
    """Made before the component is rewritten, as it judges the graph that the user gave."""

    def __init__(self, component: Component, rules: RuleSet, requests: PrecisionRequests) -> None:
        graph = component.model.graph
        decisions = {node: decide(node, rules, requests(node)) for node in graph}
        on_npu = {node for node, decision in decisions.items() if decision.precisions}
        self._partitions = count_partitions(split_into_stages(graph, on_npu, component.cut_at))
        self._npu_share = npu_share((node, node in on_npu) for node in graph)
        self._verdicts = _verdicts(component.operators, decisions)
        self._broken = {each.rule.name: each.rule for decision in decisions.values() for each in decision.objections}
        self._links = [
            (origin(maker), origin(node)) for node in graph for value in reads(node) if (maker := value.producer())
        ]

    def result(self, plan: Plan, forecast: Forecast, precision: str, *, require_npu: bool) -> CheckResult:
        placement = forecast.placement
        fallbacks = list(placement.fallbacks) if placement else plan.fallbacks()
        staying = {verdict.name: verdict for verdict in fallbacks}
        is_overruled = placement and forecast.asked_compiler
        verdicts = _overruled(self._verdicts, plan, staying) if is_overruled else self._verdicts
        nodes = _with_repairs(verdicts, plan, set(staying))
        index = {verdict.name: number for number, verdict in enumerate(nodes)}
        on_npu = {
            node: origin(node) not in staying if placement else bool(decision.precisions)
            for node, decision in plan.decisions.items()
        }
        share_after = npu_share(on_npu.items())
        return CheckResult(
            model=plan.component.source.name,
            target=plan.rules.chip.name,
            precision=precision,
            decided_by="rules and compiler" if forecast.asked_compiler else "rules",
            nodes=tuple(nodes),
            edges=tuple(
                dict.fromkeys((index[maker], index[reader]) for maker, reader in self._links if maker != reader)
            ),
            partitions=self._partitions,
            npu_share=self._npu_share.fraction,
            unsized_nodes=self._npu_share.unsized_nodes,
            reasons=_grouped(nodes, self._broken),
            after_build=Outlook(
                partitions=placement.partitions or 0 if placement else count_partitions(plan.stages()),
                npu_share=share_after.fraction,
                unsized_nodes=share_after.unsized_nodes,
                fallbacks=tuple(fallbacks),
                rewrites=dict(plan.history.counts),
                repair_costs=plan.history.costs,
                estimate=forecast.estimate,
            ),
            passed=not fallbacks if require_npu else None,
            warnings=tuple(forecast.warnings),
        )


def _verdicts(users: Mapping[str, str], decisions: Mapping[ir.Node, Decision]) -> list[NodeVerdict]:
    """A verdict for each of the user's nodes. One that became several is on the CPU if any of those is."""
    found = {name: NodeVerdict(name, op, "folded") for name, op in users.items()}
    for node, decision in decisions.items():
        earlier = found.get(origin(node))
        if earlier is None or earlier.place != "cpu":
            found[origin(node)] = decision.verdict(node, earlier.op if earlier else None)
    return list(found.values())


def _overruled(verdicts: Sequence[NodeVerdict], plan: Plan, staying: Mapping[str, NodeVerdict]) -> list[NodeVerdict]:
    """The verdicts, with the compiler's word in the place of the rules' wherever the two differ."""
    taken = {each.name: NodeVerdict(each.name, each.op, "npu") for each in plan.fallbacks()}
    return [staying.get(each.name) or taken.get(each.name, each) for each in verdicts]


def _with_repairs(verdicts: Sequence[NodeVerdict], plan: Plan, staying: set[str]) -> list[NodeVerdict]:
    precisions = plan.precisions()
    raised = {origin(node): precisions.get(name_of(node)) for node in plan.decisions}
    repairs = raised | plan.history.by_node
    return [
        replace(verdict, repair=repairs.get(verdict.name) or "no_ops", advice="nothing; `inlay build` repairs it")
        if verdict.place == "cpu" and verdict.name not in staying
        else verdict
        for verdict in verdicts
    ]


def _grouped(nodes: Sequence[NodeVerdict], rules: Mapping[str, Rule]) -> tuple[Reason, ...]:
    groups: dict[tuple[str, bool], list[NodeVerdict]] = {}
    for verdict in nodes:
        if verdict.rule:
            groups.setdefault((verdict.rule, verdict.repair is None), []).append(verdict)
    reasons = (
        Reason(
            rule,
            rules[rule].sentence if rule in rules else members[0].reason or "",
            members[0].advice or "",
            statistics.mode(each.repair for each in members),
            tuple(each.name for each in members),
        )
        for (rule, _), members in groups.items()
    )
    return tuple(sorted(reasons, key=lambda reason: (reason.repair is not None, -len(reason.nodes))))
