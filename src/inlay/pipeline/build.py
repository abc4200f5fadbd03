"""`inlay build`: from a model and a chip to a bundle."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.bundle.manifest import Origin
from inlay.bundle.staging import staged
from inlay.errors import InputError
from inlay.load.network import find_network
from inlay.pipeline.finish import seal, summarize
from inlay.pipeline.llm.build import build_llm
from inlay.pipeline.micro.build import build_micro
from inlay.pipeline.network.build import build_network
from inlay.pipeline.recipes import PathLike, Shape, TargetOption, gather, recorded, target_of
from inlay.results import Backend, BuildResult, NetworkBuildResult
from inlay.targets import Hexagon


def build(
    model: PathLike | Sequence[PathLike] | None = None,
    *,
    target: TargetOption | None = None,
    output: PathLike | None = None,
    backend: Backend | None = None,
    precision: str | None = None,
    calibration: PathLike | Sequence[PathLike] | None = None,
    shape: Shape | None = None,
    min_sqnr: float | None = None,
    bits_per_weight: float | None = None,
    context_length: int | Sequence[int] | None = None,
    prefill_length: int | None = None,
    recipe: PathLike | None = None,
) -> BuildResult | NetworkBuildResult:
    """Quantize and compile a language model, or ONNX or TFLite models. `output` is replaced only at the end.

    An option that is not given comes from the `recipe` file, if there is one.
    The GPU's compiler needs the GPU, so a GPU bundle is finished on the device by `inlay compile`.
    """
    settings = gather(
        recipe,
        model=model,
        target=target,
        output=output,
        backend=backend,
        precision=precision,
        calibration=calibration,
        shape=shape,
        min_sqnr=min_sqnr,
        bits_per_weight=bits_per_weight,
        context_length=context_length,
        prefill_length=prefill_length,
    )
    chip = target_of(settings)
    if settings.output is None:
        raise InputError("no output folder is named.", "add -o DIR")
    with progress.timed() as seconds, staged(Path(settings.output)) as folder:
        files = [find_network(name, settings.revision_of(index)) for index, name in enumerate(settings.model)]
        networks = [file for file in files if file]
        if files == [None] and isinstance(chip, Hexagon):
            built = build_llm(settings, chip, folder)
        elif None in files:
            raise InputError(
                f"{settings.model[files.index(None)]} is not an ONNX or TFLite model.",
                "build a language model by itself, and for a Snapdragon",
            )
        elif isinstance(chip, Hexagon):
            built = build_network(networks, settings, chip, folder)
        else:
            built = build_micro(networks, settings, chip, folder)
        sources = [Origin(name=file.name, revision=file.revision) if file else built.manifest.source for file in files]
        manifest = built.manifest.model_copy(update={"recipe": recorded(built.recipe or settings, sources)})
        manifest = seal(folder, manifest, built.genai_config)
    return summarize(settings.output, manifest, seconds, built.warnings, built.sample, built.reused_steps)
