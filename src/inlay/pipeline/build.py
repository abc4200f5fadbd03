"""`inlay build`: from a model and a chip to a bundle."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inlay import progress
from inlay.backends.registry import toolchain_for
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.replacing import bundle_in, refuse_to_lose
from inlay.bundle.staging import OTHER_OUTPUT, staged
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.load.recipe import Recipe
from inlay.pipeline import steps
from inlay.pipeline.evidence import with_build_verdict
from inlay.pipeline.finish import report, seal
from inlay.pipeline.library import compared_with_library
from inlay.pipeline.recipes import FixedInputs, ShapeOption, TargetOption, TorchModule, gather, target_of
from inlay.results import BuildResult, NetworkBuildResult, Processor
from inlay.tasklib.model import Build


def build(
    model: PathLike | Sequence[PathLike] | TorchModule | None = None,
    *,
    target: TargetOption | None = None,
    output: PathLike | None = None,
    backend: Processor | None = None,
    precision: str | None = None,
    calibration: PathLike | Sequence[PathLike] | None = None,
    shape: ShapeOption | None = None,
    min_sqnr: float | None = None,
    bits_per_weight: float | None = None,
    context_length: int | Sequence[int] | None = None,
    prefill_length: int | None = None,
    recipe: PathLike | None = None,
    set: FixedInputs | None = None,
    draft_length: int | None = None,
    task: str | None = None,
    example_inputs: Any = None,
    adapter: PathLike | None = None,
) -> BuildResult | NetworkBuildResult:
    """Quantize and compile a hub model, a folder, files, or an `nn.Module`. `output` is replaced only at the end.

    An option that is not given comes from the `recipe` file, if there is one.
    The GPU's compiler needs the GPU, so a GPU bundle is finished on the device by `inlay compile`.
    """
    with as_file(model, example_inputs) as source:
        settings = gather(
            recipe,
            model=source,
            target=target,
            output=output,
            task=task,
            adapter=adapter,
            backend=backend,
            precision=precision,
            calibration=calibration,
            shape=shape,
            set=set,
            min_sqnr=min_sqnr,
            bits_per_weight=bits_per_weight,
            context_length=context_length,
            prefill_length=prefill_length,
            draft_length=draft_length,
        )
        return _build(settings, recipe)


def _build(settings: Recipe, recipe_file: PathLike | None) -> BuildResult | NetworkBuildResult:
    chip = target_of(settings)
    if settings.output is None:
        raise InputError("no output folder is named.", "add -o DIR")
    toolchain = toolchain_for(chip)
    output = Path(settings.output)
    check_replaceable = functools.partial(_check_replaceable, recipe_file)
    with progress.timed() as seconds, staged(output, check_replaceable) as folder:
        draft = Draft(folder, output)
        toolchain.require_tools(settings.backend)
        task, program = steps.open_program(settings, toolchain)
        tools = task.tools()
        build = Build(program, toolchain, draft)
        for model in program.models:
            model.require_room(build)
        tools.add_samples(program)
        with compared_with_library(program) as compare:
            built = steps.build_models(task, build)
            compare(draft.as_bundle(built.compiled.manifest))
        outcome = built.outcome
        manifest = with_build_verdict(built.compiled.manifest, program, outcome.samples)
        earlier = bundle_in(output)
        if earlier and earlier.manifest.source.name != manifest.source.name:
            program.warnings.append(f"{output} held a bundle of {earlier.manifest.source.name}, and this replaces it.")
        manifest = seal(draft, manifest, tools, toolchain, program.config_folder)
    compiled = replace(built.compiled, manifest=manifest)
    warnings = [*program.warnings, *outcome.warnings]
    return report(
        tools, toolchain, compiled, settings.output, seconds, warnings, outcome.reused_steps, outcome.sample_run
    )


def _check_replaceable(recipe_file: PathLike | None, destination: Path) -> None:
    """The bundle's own recipe may have been edited, if it is the one that this build follows."""
    kept = []
    if recipe_file and Path(recipe_file).expanduser().resolve() == destination / layout.RECIPE:
        kept.append(layout.RECIPE)
    refuse_to_lose(destination, kept, OTHER_OUTPUT)
