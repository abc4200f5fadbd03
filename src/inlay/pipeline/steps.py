"""The steps between a task's program and a back end's compiler, in their one order."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace

from inlay import progress, resources
from inlay.backends.registry import loader_for
from inlay.backends.toolchain import Compiled, Toolchain
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Manifest, StoredJudgement
from inlay.errors import InputError, VendorError
from inlay.graph.values import origin
from inlay.load.recipe import Recipe
from inlay.pipeline.finish import first_manifest
from inlay.pipeline.self_checked import build_self_checked
from inlay.place.plan import MOST_COMPILER_ROUNDS, Plan
from inlay.place.repair import repair_miscomputed
from inlay.place.verdicts import PrecisionRequests
from inlay.program import Component, Program
from inlay.quantize.calibrate import calibrate
from inlay.results import SampleRun
from inlay.rewrite.driver import rewrite_graph
from inlay.tasklib.choice import find_task
from inlay.tasklib.networks.closing import ClosingCheck, ComponentCheck
from inlay.tasklib.task import Task


def open_program(recipe: Recipe, toolchain: Toolchain, *, for_check: bool = False) -> tuple[Task, Program]:
    """Find the task that the recipe's models are for, and have it read them."""
    task, found, recipe = find_task(recipe)
    tools = task.tools()
    if for_check and tools.no_check:
        raise InputError(f"{recipe.model[0]} is not an ONNX or TFLite model.", f"name such a file; {tools.no_check}")
    return task, tools.program(found, recipe, toolchain)


def precision_requests(
    component: Component, toolchain: Toolchain, recipe: Recipe, *, has_data: bool
) -> PrecisionRequests:
    has_ranges = has_data or bool(component.encodings)
    return PrecisionRequests(toolchain.policy.precisions(recipe, has_ranges=has_ranges), component.choices)


def rewrite_and_place(component: Component, toolchain: Toolchain, requests: PrecisionRequests) -> Plan:
    sparingly = toolchain.policy.keeps_given_integers and bool(component.encodings)
    history = rewrite_graph(component.model.graph, toolchain.rules, requests, sparingly=sparingly)
    plan = Plan(component, toolchain.rules, requests, history)
    plan.decide()
    return plan


def plan_program(program: Program, toolchain: Toolchain) -> list[Plan]:
    """Rewrite and place each component that its task has not placed already."""
    plans = []
    for component in program.components:
        if component.placed is None:
            requests = precision_requests(component, toolchain, program.recipe, has_data=component.samples is not None)
            with progress.step("rewrite"):
                plans.append(rewrite_and_place(component, toolchain, requests))
            plans[-1].refuse_unwritable()
    return plans


def quantize_program(program: Program, plans: Sequence[Plan], toolchain: Toolchain, draft: Draft) -> None:
    """Settle every range and width. Weights that come a layer at a time are rounded now, others when written."""
    if program.layers:
        program.layers.quantize(draft)
    _settle_ranges(plans, toolchain)
    program.warnings += toolchain.policy.choose_widths(plans, program.recipe.min_sqnr)
    if program.recipe.precision == "auto" and any(plan.requests.default == ("fp16",) for plan in plans):
        program.warnings.append(
            "With no --calibration data the model is fp16. With data, smaller and faster precisions are tried."
        )


def _settle_ranges(plans: Sequence[Plan], toolchain: Toolchain) -> None:
    if any(plan.component.samples and toolchain.policy.needs_ranges(plan) for plan in plans):
        calibrate(plans)
    for plan in plans:
        toolchain.policy.settle(plan, has_data=plan.component.samples is not None)


def write_and_compile(
    task: Task, program: Program, plans: Sequence[Plan], toolchain: Toolchain, draft: Draft
) -> tuple[Compiled, SampleRun | None]:
    """Write the portable files, compile them, and run samples. The compiler and its emulator have the last word:
    a node that one refuses or the other gets wrong is planned again, for a new try."""
    if program.self_check:
        write = functools.partial(_write, task, program, plans, toolchain, draft)
        return build_self_checked(program, toolchain, draft, write), None
    rounds = 0
    while True:
        manifest = _write(task, program, plans, toolchain, draft)
        if manifest.backend in toolchain.compiled_on_device:
            return Compiled(manifest), None
        if not plans:
            return toolchain.compile(draft, manifest, {}), None
        with progress.step("run the reference"):
            loader = loader_for(draft.as_bundle(manifest))
            whole = program.judge(loader) if program.judge else None
            check = ClosingCheck(plans, loader, whole, keeps_integers=toolchain.policy.keeps_given_integers)
        may_try_again = rounds < MOST_COMPILER_ROUNDS
        changes: list[str] = []
        if may_try_again and check.leave_extremes_to_the_cpu():
            _settle_ranges(plans, toolchain)
        else:
            try:
                compiled = toolchain.compile(draft, manifest, check.feeds())
            except VendorError:
                if not may_try_again or not (changes := _replan_refused(plans, toolchain)):
                    raise
            else:
                if may_try_again:
                    changes = _repair(check.miscomputed(compiled.emulated), plans, toolchain)
                if not changes:
                    return _judged(compiled, check)
        program.warnings += changes
        del check, loader  # On Windows, the files that they have mapped could not be removed.
        draft.clear()
        rounds += 1


def _judged(compiled: Compiled, check: ClosingCheck) -> tuple[Compiled, SampleRun | None]:
    sample, judgement = check.result(compiled.emulated)
    judgement = judgement.seconded_by(compiled.runtime_check)
    manifest = compiled.manifest.changed(judgement=StoredJudgement.of(judgement))
    return replace(compiled, manifest=manifest, warnings=[*check.warnings, *compiled.warnings]), sample


def _write(task: Task, program: Program, plans: Sequence[Plan], toolchain: Toolchain, draft: Draft) -> Manifest:
    with progress.step("write the graphs" if program.layers else "quantize and write"):
        # A decoder's graphs hold no weights, so there is little to collect, and a great many objects to walk.
        with resources.without_garbage_collection() if program.layers else contextlib.nullcontext():
            written = toolchain.write(program, plans, draft)
        for name, content in program.files.items():
            draft.add(name, "host").write_bytes(content)
    program.warnings += [warning for each in written.values() for warning in each.warnings]
    return first_manifest(task, program, plans, written, toolchain.chip)


def _replan_refused(plans: Sequence[Plan], toolchain: Toolchain) -> list[str]:
    refused = [node for plan in plans for node in plan.learn(toolchain.refusals(plan))]
    names = ", ".join(list(dict.fromkeys(f'"{origin(node)}" ({node.op_type})' for node in refused))[:5])
    return [f"The compiler refused {names} as first planned, so it has another precision or place."] if names else []


def _repair(faulty: Sequence[ComponentCheck], plans: Sequence[Plan], toolchain: Toolchain) -> list[str]:
    found = ((check.plan, toolchain.miscomputed(check.plan, check.most_telling_sample)) for check in faulty)
    changes = [repair_miscomputed(plan, node) for plan, node in found if node]
    if changes:
        _settle_ranges(plans, toolchain)
    return changes
