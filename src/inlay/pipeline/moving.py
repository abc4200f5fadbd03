"""Compile a bundle for another chip than it was quantized for, and find what that chip would have had otherwise."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inlay import progress
from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.backends.stored_runs import StageRun, is_quick_to_emulate, plausible_sample, stage_runs
from inlay.backends.toolchain import Compiled, Toolchain
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, StoredChip, StoredJudgement
from inlay.bundle.pending import PendingBundle
from inlay.errors import InputError, VendorError
from inlay.graph.closeness import sqnr_db
from inlay.pipeline import steps
from inlay.pipeline.recipes import gather
from inlay.quantize.judge import WRONG_DB
from inlay.tasklib.networks.model import precision_requests


def compile_moved(pending: PendingBundle, manifest: Manifest, toolchain: Toolchain, build_again: str) -> Compiled:
    """Compile the portable files that the pending bundle holds.

    A compiler that places operators itself leaves the rules to say what a build would have repaired. One that takes a
    graph whole or not at all has an emulator, which is held to the reference CPU.
    """
    earlier = toolchain_for(chip_of(pending.as_bundle(manifest)))
    manifest = _for_chip(manifest, toolchain)
    unfit = toolchain.unfit_for(manifest, earlier.chip)
    if unfit and manifest.judgement.verdict == "good":
        reason = f"{unfit} `inlay verify --on emulator` shows what that costs; or {build_again}."
        manifest = manifest.changed(judgement=StoredJudgement(verdict="unchecked", reason=reason))
    bundle = pending.as_bundle(manifest)

    if toolchain.policy.keeps_given_integers:
        warnings = []
        for stage in manifest.stages:
            warnings += _rules_warnings(bundle.folder / stage.portable, toolchain, earlier, build_again)
        compiled = toolchain.compile(pending, manifest, {})
        return replace(compiled, warnings=[*warnings, *compiled.warnings])

    runs = _reference_runs(bundle)
    feeds = {str(run.stage.compiled): [run.inputs] for run in runs}
    try:
        compiled = toolchain.compile(pending, manifest, feeds)
    except VendorError as error:
        raise VendorError(f"{error.cause} The bundle was quantized for {earlier.chip.name}.", build_again) from None
    if not compiled.emulated:
        return compiled
    return _judged(compiled, runs, build_again)


def _for_chip(manifest: Manifest, toolchain: Toolchain) -> Manifest:
    """The manifest for another chip, whose fallbacks the earlier chip's reasons would not explain."""
    components = {}
    for name, component in manifest.components.items():
        if component.placement:
            component = component.changed(placement=component.placement.changed(fallbacks=()))
        components[name] = component
    return manifest.changed(target=StoredChip(**toolchain.chip.model_dump(mode="json")), components=components)


def _rules_warnings(portable_file: Path, toolchain: Toolchain, earlier: Toolchain, build_again: str) -> list[str]:
    chip = toolchain.chip.name
    recipe = gather(None, model=portable_file, target=toolchain.chip, task="tensors")
    _, program = steps.open_program(recipe, toolchain)
    (component,) = program.components
    graph = component.model.graph

    unmet = set(toolchain.policy.unmet_by(graph, component.encodings))
    unmet -= set(earlier.policy.unmet_by(graph, component.encodings))
    if unmet:
        raise InputError(f"the bundle was quantized for {earlier.chip.name}, and on {chip} {min(unmet)}.", build_again)

    requests = precision_requests(component, toolchain, recipe, has_data=True)
    sentences = []
    for node in graph:
        objections = toolchain.rules.objections(node, requests(node)[-1])
        if objections and all(objection.rule.repair for objection in objections):
            sentences.append(objections[0].rule.sentence)
    if not sentences:
        return []
    return [
        f"{len(sentences):,} of the operators break the rules of {chip}, such as this one: "
        f"{sentences[0]} A build from the float model repairs them: {build_again}."
    ]


def _reference_runs(bundle: Bundle) -> list[StageRun]:
    """What goes into and out of each of the chip's stages.

    A made-up sample says nothing of graphs that share their weights and a state, so those are left to `verify`.
    """
    names = bundle.manifest.components_with_own_weights
    if not names or not is_quick_to_emulate(bundle):
        return []
    with progress.step("run the reference"), progress.silenced():
        components = loader_for(bundle).load("cpu", names).components.values()
        runs: list[StageRun] = []
        try:
            for component in components:
                runs += stage_runs(component, plausible_sample(component.stored))
        except VendorError:  # A made-up sample does not suit the model, and the verdict says that nothing ran.
            return []
    return [run for run in runs if run.stage.compiled]


def _judged(compiled: Compiled, runs: Sequence[StageRun], build_again: str) -> Compiled:
    scores = []
    for run in runs:
        (emulated,) = compiled.emulated[str(run.stage.compiled)]
        for ours, (name, expected) in zip(emulated, run.outputs.items(), strict=True):
            if expected.dtype.kind == "f":
                scores.append((sqnr_db(ours, expected), name))
    earlier = compiled.manifest.judgement
    if not scores or earlier.verdict == "wrong":
        return compiled
    decibels, name = min(scores)
    found = (
        f'On a made-up sample, the emulator of {compiled.manifest.target.name} gives "{name}" {decibels:.1f} dB from'
    )
    if decibels < WRONG_DB:
        reason = f"{found} the reference CPU. `inlay verify --on emulator` tries real ones; or {build_again}."
        judgement = StoredJudgement(verdict="doubtful", reason=reason, ran_on="emulator")
    elif earlier.verdict == "unchecked":
        reason = f"{found} the reference CPU, and nothing further. `inlay verify` gives a verdict."
        judgement = StoredJudgement(verdict="unchecked", reason=reason, ran_on="emulator")
    else:
        return compiled
    return replace(compiled, manifest=compiled.manifest.changed(judgement=judgement))
