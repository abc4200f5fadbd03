"""Explain where each of the user's nodes runs as the model stands, and where it will after a build."""

import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from inlay.component import Component
from inlay.graph.values import name_of, origin, reads
from inlay.place.plan import Plan
from inlay.place.stages import count_partitions, split_into_stages
from inlay.place.verdicts import Decision, PrecisionRequests, decide, nodes_on_npu, npu_share
from inlay.results import CheckResult, GraphEstimate, NodeVerdict, Outlook, Placement, Reason
from inlay.targets.rule import Rule, RuleSet


@dataclass(frozen=True)
class Forecast:
    """What a back end can say of a planned component with no data."""

    asked_compiler: bool
    # This is set where the compiler places the nodes by itself, and not as the plan does.
    placement: Placement | None = None
    estimate: GraphEstimate | None = None
    warnings: Sequence[str] = ()
    # This says why a build will refuse the model.
    refusal: str | None = None
    # Samples may yet move these nodes from the NPU to the CPU.
    open_to_samples: Sequence[ir.Node] = ()


class Explanation:
    """It is made before the component is rewritten, as it judges the graph that the user gave."""

    def __init__(self, component: Component, rules: RuleSet, requests: PrecisionRequests) -> None:
        graph = component.model.graph
        decisions = {node: decide(node, rules, requests(node)) for node in graph}
        on_npu = nodes_on_npu(decisions)
        self._partitions = count_partitions(split_into_stages(graph, on_npu, component.cut_at))
        self._npu_share = npu_share((node, node in on_npu) for node in graph)
        self._verdicts = _verdicts(component.operators, decisions)
        self._broken_rules = _broken_rules(decisions)
        self._links = _links(graph)

    def result(self, plan: Plan, forecast: Forecast, precision: str, *, require_npu: bool) -> CheckResult:
        """The report of `check`. `plan` is for the same component, once that is rewritten."""
        outlook = _outlook(plan, forecast)
        staying = {verdict.name: verdict for verdict in outlook.fallbacks}
        verdicts = self._verdicts
        if forecast.placement is not None and forecast.asked_compiler:
            verdicts = _overruled(verdicts, plan, staying)
        verdicts = _with_repairs(verdicts, plan, staying)

        numbers = {verdict.name: number for number, verdict in enumerate(verdicts)}
        edges = [(numbers[producer], numbers[reader]) for producer, reader in self._links]
        passed = None
        if require_npu:
            passed = not outlook.fallbacks and not outlook.refusal

        return CheckResult(
            model=plan.component.source.name,
            target=plan.rules.chip.name,
            precision=precision,
            decided_by="rules and compiler" if forecast.asked_compiler else "rules",
            nodes=tuple(verdicts),
            edges=tuple(edges),
            partitions=self._partitions,
            npu_share=self._npu_share.fraction,
            unsized_nodes=self._npu_share.unsized_nodes,
            reasons=_reasons(verdicts, self._broken_rules),
            after_build=outlook,
            passed=passed,
            warnings=(*_caveats(outlook), *forecast.warnings),
        )


def _verdicts(users_operators: Mapping[str, str], decisions: Mapping[ir.Node, Decision]) -> list[NodeVerdict]:
    """A verdict for each of the user's nodes. One that became several is on the CPU if any of those is."""
    verdicts = {name: NodeVerdict(name, op, "folded") for name, op in users_operators.items()}
    for node, decision in decisions.items():
        name = origin(node)
        if name not in verdicts:
            verdicts[name] = decision.verdict(node)
        elif verdicts[name].place != "cpu":
            verdicts[name] = decision.verdict(node, verdicts[name].op)
    return list(verdicts.values())


def _broken_rules(decisions: Mapping[ir.Node, Decision]) -> dict[str, Rule]:
    rules = {}
    for decision in decisions.values():
        for objection in decision.objections:
            rules[objection.rule.name] = objection.rule
    return rules


def _links(graph: ir.Graph) -> list[tuple[str, str]]:
    """The pairs of the user's nodes in which the second reads a result of the first, by name."""
    links = []
    for node in graph:
        for value in reads(node):
            producer = value.producer()
            if producer is not None and origin(producer) != origin(node):
                links.append((origin(producer), origin(node)))
    return list(dict.fromkeys(links))


def _outlook(plan: Plan, forecast: Forecast) -> Outlook:
    """Where the nodes will run after a build."""
    placement = forecast.placement
    if placement is None:
        fallbacks = plan.fallbacks()
        partitions = count_partitions(plan.stages())
        on_npu = nodes_on_npu(plan.decisions)
    else:
        fallbacks = list(placement.fallbacks)
        partitions = placement.partitions or 0
        on_cpu = {verdict.name for verdict in fallbacks}
        on_npu = {node for node in plan.decisions if origin(node) not in on_cpu}

    share = npu_share((node, node in on_npu) for node in plan.decisions)
    return Outlook(
        partitions=partitions,
        npu_share=share.fraction,
        unsized_nodes=share.unsized_nodes,
        fallbacks=tuple(fallbacks),
        rewrites=dict(plan.history.counts),
        repair_costs=plan.history.costs,
        estimate=forecast.estimate,
        refusal=forecast.refusal,
        depends_on_samples=tuple(dict.fromkeys(origin(node) for node in forecast.open_to_samples if node in on_npu)),
    )


def _caveats(outlook: Outlook) -> list[str]:
    caveats = []
    if outlook.refusal:
        caveats.append(f"`build` will refuse the model: {outlook.refusal}")
    elif outlook.depends_on_samples:
        first, *others = outlook.depends_on_samples
        nodes = f'"{first}" and {len(others):,} more' if others else f'"{first}"'
        caveats.append(
            f"The place of {nodes} depends on the samples: values that are too far apart for the NPU's numbers stay in "
            "float, on the CPU. With --calibration, `check` settles it."
        )
    return caveats


def _overruled(verdicts: Sequence[NodeVerdict], plan: Plan, staying: Mapping[str, NodeVerdict]) -> list[NodeVerdict]:
    """The verdicts, with the compiler's word in the place of the rules' wherever the two differ."""
    refused_by_rules = {verdict.name: verdict for verdict in plan.fallbacks()}
    overruled = []
    for verdict in verdicts:
        if verdict.name in staying:
            overruled.append(staying[verdict.name])
        elif verdict.name in refused_by_rules:
            overruled.append(NodeVerdict(verdict.name, refused_by_rules[verdict.name].op, "npu"))
        else:
            overruled.append(verdict)
    return overruled


def _with_repairs(verdicts: Sequence[NodeVerdict], plan: Plan, staying: Collection[str]) -> list[NodeVerdict]:
    """Say of each node that a build moves to the NPU what does so: a rewrite, or else a higher precision."""
    precisions = plan.precisions()
    raised_to = {origin(node): precisions.get(name_of(node)) for node in plan.decisions}
    repairs = raised_to | plan.history.by_node

    with_repairs = []
    for verdict in verdicts:
        if verdict.place == "cpu" and verdict.name not in staying:
            repair = repairs.get(verdict.name) or "no_ops"
            verdict = replace(verdict, repair=repair, advice="nothing; `inlay build` repairs it")
        with_repairs.append(verdict)
    return with_repairs


def _reasons(verdicts: Sequence[NodeVerdict], rules: Mapping[str, Rule]) -> tuple[Reason, ...]:
    """The verdicts grouped by rule. Those that no build repairs come first, and then the largest groups."""
    groups: dict[tuple[str, bool], list[NodeVerdict]] = {}
    for verdict in verdicts:
        if verdict.rule:
            is_repaired = verdict.repair is not None
            groups.setdefault((verdict.rule, is_repaired), []).append(verdict)

    reasons = []
    for (rule_name, _), members in groups.items():
        first = members[0]
        if rule_name in rules:
            sentence = rules[rule_name].sentence
        else:
            sentence = first.reason or ""
        commonest_repair = statistics.mode(member.repair for member in members)
        names = tuple(member.name for member in members)
        reasons.append(Reason(rule_name, sentence, first.advice or "", commonest_repair, names))
    reasons.sort(key=lambda reason: (reason.repair is not None, -len(reason.nodes)))
    return tuple(reasons)
