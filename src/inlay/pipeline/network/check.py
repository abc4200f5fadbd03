"""`inlay check`: where each node of a model runs and why, before any data or slow work."""

from __future__ import annotations

import contextlib
import gc
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from inlay.backends.qnn import provider
from inlay.errors import InputError
from inlay.graph.values import name_of, origin, reads, users_operators
from inlay.load.network import find_network
from inlay.load.recipe import Recipe
from inlay.pipeline.micro.trial import foresee
from inlay.pipeline.network import options
from inlay.pipeline.network.diagnose import MOST_ROUNDS, learn_refusals
from inlay.pipeline.network.htp_plans import HtpPlan
from inlay.pipeline.network.plans import Plan
from inlay.pipeline.network.variants import open_variants
from inlay.pipeline.recipes import PathLike, Shape, TargetOption, gather, target_of
from inlay.place.stages import count_partitions, split_into_stages
from inlay.place.verdicts import Decision, decide, npu_share
from inlay.results import CheckResult, Comparison, NodeVerdict, Outlook, Reason
from inlay.targets import Chip, Hexagon
from inlay.targets.rules import Rule


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """The collector would walk the whole graph again and again, and find next to nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def check(
    model: PathLike | None = None,
    *,
    target: TargetOption | Sequence[TargetOption] | None = None,
    shape: Shape | None = None,
    precision: str | None = None,
    recipe: PathLike | None = None,
    require_npu: bool = False,
    ask_compiler: bool = False,
) -> CheckResult | Comparison:
    """Explain a model as it stands, and as `build` will leave it when it has data. A list of chips compares them."""
    targets: Sequence[object] = (target or [None]) if isinstance(target, list | tuple) else [target]
    recipes = [gather(recipe, model=model, target=each, shape=shape, precision=precision) for each in targets]
    chips = list(map(target_of, recipes))
    results = [_check(*each, require_npu, ask_compiler) for each in zip(recipes, chips, strict=True)]
    if not isinstance(target, list | tuple):
        return results[0]
    warnings = tuple(f"{result.target}: {warning}" for result in results for warning in result.warnings)
    passed = all(result.passed for result in results) if require_npu else None
    return Comparison(results[0].model, tuple(results), passed, warnings)


@_without_collections()
def _check(settings: Recipe, chip: Chip, require_npu: bool, ask_compiler: bool) -> CheckResult:
    files = [find_network(name, settings.revision_of(index)) for index, name in enumerate(settings.model)]
    if files[0] is None:
        raise InputError(
            f"{settings.model[0]} is not an ONNX or TFLite model.",
            "name such a file; a language model needs no check, as `inlay build` writes its graphs for the NPU",
        )
    options.check_options(settings, chip)
    variant, *others = open_variants([file for file in files if file], settings)
    if others:
        raise InputError("check explains one model at one set of shapes.", "check each by itself")
    wanted = options.wanted_precisions(settings.precision if isinstance(chip, Hexagon) else "w8a8")
    graph, wishes, users = variant.model.graph, variant.wishes(wanted), users_operators(variant.original.graph)
    decisions = {node: decide(node, chip, wishes(node)) for node in graph}
    on_npu = {node for node, decision in decisions.items() if decision.precisions}
    partitions = count_partitions(split_into_stages(graph, on_npu, settings.cut.at))
    share, verdicts = npu_share((node, node in on_npu) for node in graph), _verdicts(users, decisions)
    rules = {each.rule.name: each.rule for decision in decisions.values() for each in decision.objections}
    links = [(origin(maker), origin(node)) for node in graph for value in reads(node) if (maker := value.producer())]

    variant.rewrite(chip, wishes)
    plan, estimate, warnings = Plan(variant, chip, wishes, settings.cut.at), None, list[str]()
    if isinstance(chip, Hexagon):
        plan, record = _plan_for_hexagon(HtpPlan(variant, chip, wishes, settings.cut.at), ask_compiler), None
    else:
        record, ask_compiler, warnings = foresee(plan, chip, ask_compiler=ask_compiler)
        estimate = record.estimate if record else None
    fallbacks = list(record.fallbacks) if record else plan.fallbacks()
    staying = {verdict.name: verdict for verdict in fallbacks}
    if record and ask_compiler:
        verdicts = _overruled(verdicts, plan, staying)
    nodes = _with_repairs(verdicts, plan, set(staying))
    on_npu = {n for n, each in plan.decisions.items() if origin(n) not in staying or (each.precisions and not record)}
    index = {verdict.name: number for number, verdict in enumerate(nodes)}
    return CheckResult(
        model=variant.file.name,
        target=chip.name,
        precision=settings.precision,
        decided_by="rules and compiler" if ask_compiler else "rules",
        nodes=tuple(nodes),
        edges=tuple(dict.fromkeys((index[maker], index[reader]) for maker, reader in links if maker != reader)),
        partitions=partitions,
        npu_share=share,
        reasons=_grouped(nodes, rules),
        after_build=Outlook(
            partitions=record.partitions if record else count_partitions(plan.stages()),
            npu_share=npu_share((node, node in on_npu) for node in plan.decisions),
            fallbacks=tuple(fallbacks),
            rewrites=dict(variant.history.counts),
            repair_costs=variant.history.costs,
            estimate=estimate,
        ),
        passed=not fallbacks if require_npu else None,
        warnings=tuple(warnings),
    )


def _verdicts(users: Mapping[str, str], decisions: Mapping[ir.Node, Decision]) -> list[NodeVerdict]:
    """Where the opset's upgrade made several nodes of one, it is on the CPU if any of them is."""
    found = {name: NodeVerdict(name, op, "folded") for name, op in users.items()}
    for node, decision in decisions.items():
        earlier = found.get(origin(node))
        if earlier is None or earlier.place != "cpu":
            found[origin(node)] = decision.verdict(node, earlier.op if earlier else None)
    return list(found.values())


def _overruled(verdicts: Sequence[NodeVerdict], plan: Plan, staying: Mapping[str, NodeVerdict]) -> list[NodeVerdict]:
    """By the compiler, in either direction."""
    taken = {each.name: NodeVerdict(each.name, each.op, "npu") for each in plan.fallbacks()}
    return [staying.get(each.name) or taken.get(each.name, each) for each in verdicts]


def _with_repairs(verdicts: Sequence[NodeVerdict], plan: Plan, staying: set[str]) -> list[NodeVerdict]:
    precisions = plan.precisions()
    raised = {origin(node): precisions.get(name_of(node)) for node in plan.decisions}
    repairs = raised | plan.variant.history.by_node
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


def _plan_for_hexagon(plan: HtpPlan, ask_compiler: bool) -> Plan:
    plan.keep_given_encodings(has_data=True)
    if ask_compiler:
        provider.require_compiler("npu")
        plan.assume_ranges()
        for _ in range(MOST_ROUNDS):
            if not learn_refusals(plan):
                break
    return plan
