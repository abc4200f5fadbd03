"""`inlay check`: where each node of a model runs and why, before any data or slow work."""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from inlay.backends.qnn import provider
from inlay.errors import InputError
from inlay.graph.values import is_float, name_of, origin, reads
from inlay.load.network import find_network
from inlay.pipeline.network import options
from inlay.pipeline.network.diagnose import MOST_ROUNDS, learn_refusals
from inlay.pipeline.network.plans import Plan
from inlay.pipeline.network.variants import open_variants
from inlay.pipeline.recipes import Shape, TargetOption, gather, target_of
from inlay.place.stages import count_partitions, split_into_stages
from inlay.place.verdicts import Decision, decide, npu_share
from inlay.quantize.calibrate import Range
from inlay.results import CheckResult, NodeVerdict, Outlook, Reason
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


@_without_collections()
def check(
    model: str | os.PathLike[str] | None = None,
    *,
    target: TargetOption | None = None,
    shape: Shape | None = None,
    precision: str | None = None,
    recipe: str | os.PathLike[str] | None = None,
    require_npu: bool = False,
    ask_compiler: bool = False,
) -> CheckResult:
    """Explain an ONNX model as it stands, and as `build` will leave it when it has calibration data."""
    settings = gather(recipe, model=model, target=target, shape=shape, precision=precision)
    chip = target_of(settings)
    files = [find_network(name, settings.revision_of(index)) for index, name in enumerate(settings.model)]
    if files[0] is None:
        raise InputError(
            f"{settings.model[0]} is not an ONNX model.",
            "name an .onnx file; a language model needs no check, as `inlay build` writes its graphs for the NPU",
        )
    options.check_options(settings, chip)
    variant, *others = open_variants([file for file in files if file], settings)
    if others:
        raise InputError("check explains one model at one set of shapes.", "check each by itself")
    graph, wishes = variant.model.graph, variant.wishes(options.wanted_precisions(settings.precision))
    users = {name_of(node): node for node in variant.original.graph}
    decisions = {node: decide(node, chip, wishes(node)) for node in graph}
    on_npu = {node for node, decision in decisions.items() if decision.precisions}
    partitions = count_partitions(split_into_stages(graph, on_npu, settings.cut.at))
    share, verdicts = npu_share((node, node in on_npu) for node in graph), _verdicts(users, decisions)
    rules = {each.rule.name: each.rule for decision in decisions.values() for each in decision.objections}
    links = [(origin(maker), origin(node)) for node in graph for value in reads(node) if (maker := value.producer())]

    variant.rewrite(chip, wishes)
    plan = Plan(variant, chip, wishes, settings.cut.at)
    plan.keep_given_encodings(has_data=True)
    if ask_compiler:
        _ask_compiler(plan)
    fallbacks = plan.fallbacks()
    nodes = _with_repairs(verdicts, plan, {verdict.name for verdict in fallbacks})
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
            partitions=count_partitions(plan.stages()),
            npu_share=npu_share((node, bool(decision.precisions)) for node, decision in plan.decisions.items()),
            fallbacks=tuple(fallbacks),
            rewrites=dict(variant.history.counts),
        ),
        passed=not fallbacks if require_npu else None,
    )


def _verdicts(users: Mapping[str, ir.Node], decisions: Mapping[ir.Node, Decision]) -> list[NodeVerdict]:
    """Where the opset's upgrade made several nodes of one, it is on the CPU if any of them is."""
    found = {name: NodeVerdict(name, node.op_type, "folded") for name, node in users.items()}
    for node, decision in decisions.items():
        earlier = found.get(origin(node))
        if earlier is None or earlier.place != "cpu":
            found[origin(node)] = decision.verdict(node, earlier.op if earlier else None)
    return list(found.values())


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
            rules[rule].sentence,
            members[0].advice or "",
            statistics.mode(each.repair for each in members),
            tuple(each.name for each in members),
        )
        for (rule, _), members in groups.items()
    )
    return tuple(sorted(reasons, key=lambda reason: (reason.repair is not None, -len(reason.nodes))))


def _ask_compiler(plan: Plan) -> None:
    """Only placement is asked, so any ranges will do."""
    provider.require_compiler("npu")
    graph = plan.variant.model.graph
    floats = filter(is_float, (*graph.inputs, *(value for node in graph for value in node.outputs)))
    plan.ranges = dict.fromkeys(map(name_of, floats), Range(-4, 4)) | plan.ranges
    for _ in range(MOST_ROUNDS):
        if not learn_refusals(plan):
            return
