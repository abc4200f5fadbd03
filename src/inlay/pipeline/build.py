"""`inlay build`: from a model and a chip to a bundle."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inlay import progress
from inlay.backends.registry import toolchain_for
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.pending import PendingBundle
from inlay.bundle.replacing import bundle_in, refuse_to_lose
from inlay.bundle.staging import OTHER_OUTPUT, staged
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.load.recipe import Recipe
from inlay.pipeline import steps
from inlay.pipeline.evidence import with_build_verdict
from inlay.pipeline.finish import build_result, seal
from inlay.pipeline.library import compared_with_library
from inlay.pipeline.recipes import TargetOption, TorchModule, gather, target_of
from inlay.results import BuildResult
from inlay.tasklib.program import Build
from inlay.tasklib.tools import ReadsSamples


def build(
    model: PathLike | Sequence[PathLike] | TorchModule | None = None,
    *,
    target: TargetOption | None = None,
    output: PathLike | None = None,
    task: str | None = None,
    recipe: PathLike | None = None,
    example_inputs: Any = None,
    **options: Any,
) -> BuildResult:
    """Quantize and compile a model for a chip.

    Args:
        model: A hub name, a folder, an `nn.Module`, or one or several .onnx, .tflite or .pt2 files.
        target: A chip's name, a .toml file that describes one, or a `Target`.
        output: The bundle's folder. What is there is replaced only once the build has succeeded.
        task: What the model is for. By default its own files decide.
        recipe: A TOML file, which gives any of the arguments that the call leaves out.
        example_inputs: The inputs with which an `nn.Module` is exported.
        **options: The task's options, as `inlay build --help` lists them, with underscores for dashes. Every task takes
            `precision` and `calibration`. A network takes `shape`, `set`, `signature`, `pixels` and `min_sqnr`, and one
            that reads text `context_length`. A language model takes `context_length`, `one_context`, `prefill_length`,
            `draft_length`, `bits_per_weight`, `adapter`, `photos` and `backend`.

    Returns:
        The result, whose fields are the keys of `inlay build --json`. A verdict of "wrong" is not an exception. The
        GPU's compiler needs the GPU, so a GPU bundle is finished on the device by `inlay compile`.

    Raises:
        InputError: The model, the data or an option cannot be used.
        VendorError: A vendor's tool is missing, or has failed.
    """
    with as_file(model, example_inputs) as source:
        settings = gather(recipe, model=source, target=target, output=output, task=task, **options)
        return _build(settings, recipe)


def _build(settings: Recipe, recipe_file: PathLike | None) -> BuildResult:
    chip = target_of(settings)
    if settings.output is None:
        raise InputError("no output folder is named.", "add -o DIR")
    toolchain = toolchain_for(chip)
    output = Path(settings.output)
    check_replaceable = functools.partial(_check_replaceable, recipe_file)

    with progress.timed() as seconds, staged(output, check_replaceable) as folder:
        pending = PendingBundle(folder, output)
        toolchain.require_tools(settings.backend)
        task, program = steps.open_program(settings, toolchain)
        tools = task.tools()
        build = Build(program, toolchain, pending)
        for model in program.models:
            model.require_room(build)
        if isinstance(tools, ReadsSamples):
            tools.refuse_unbuildable(program)
            tools.add_samples(program)

        with compared_with_library(program) as compare:
            built = steps.build_models(task, build)
            compare(pending.as_bundle(built.compiled.manifest))
        manifest = with_build_verdict(built.compiled.manifest, program, built.outcome.samples)

        earlier = bundle_in(output)
        if earlier and earlier.manifest.source.name != manifest.source.name:
            program.warnings.append(f"{output} held a bundle of {earlier.manifest.source.name}, and this replaces it.")
        manifest = seal(pending, manifest, tools, toolchain, program.config_folder)

    return build_result(
        Bundle(output.expanduser(), manifest),
        settings.output,
        seconds,
        warnings=[*program.warnings, *built.outcome.warnings, *built.compiled.warnings],
        reused_steps=built.outcome.reused_steps + built.compiled.reused_steps,
        sample_run=built.outcome.sample_run,
    )


def _check_replaceable(recipe_file: PathLike | None, destination: Path) -> None:
    """The bundle's own recipe may have been edited, if it is the one that this build follows."""
    kept = []
    if recipe_file and Path(recipe_file).expanduser().resolve() == destination / layout.RECIPE:
        kept.append(layout.RECIPE)
    refuse_to_lose(destination, kept, OTHER_OUTPUT)
