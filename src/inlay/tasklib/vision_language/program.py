"""Read a language model that sees photos into a program of its encoder and its decoder."""

from dataclasses import replace
from pathlib import Path

from inlay.backends.toolchain import Toolchain
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.load.models.llm import LlmSource
from inlay.load.models.transformers_folder import TransformersFolder
from inlay.load.models.vision_language import Vision, open_vision
from inlay.load.recipe import Recipe
from inlay.models.vision.families import VISION_FAMILIES
from inlay.quantize.decoder.conditioned import NpuWeights
from inlay.tasklib.decoders.program import WithPhotos, decoder_program, decoder_settings
from inlay.tasklib.program import Program
from inlay.tasklib.vision_language.encoder import PhotoNetwork, build_photos


def vision_of(source: LlmSource, wanted: bool | None) -> Vision | None:
    """The part of the model that sees photos, if it has one and that is wanted. With None, its family decides."""
    family = VISION_FAMILIES.get(source.config.family.model_type)
    if family is None or not isinstance(source, TransformersFolder):
        if wanted:
            raise InputError(
                f"Inlay can give {source.source.name} no photos.",
                f"leave out --photos, or choose a model of one of these families: {', '.join(VISION_FAMILIES)}",
            )
        return None
    if not (family.is_built_by_default if wanted is None else wanted):
        return None
    config = replace(source.config, rows_attend_both_ways=family.attends_both_ways)
    return open_vision(replace(source, config=config), family)


def vision_language_program(vision: Vision, recipe: Recipe, toolchain: Toolchain) -> Program:
    if recipe.backend != "npu":
        raise InputError("photos are encoded only on the NPU.", "leave out --backend, or add --no-photos")
    source = vision.source
    folders = [name for name in recipe.calibration if Path(name).expanduser().is_dir()]
    if len(folders) > 1:
        raise InputError("a vision-language model is calibrated on one folder of photos.", "join the folders")
    texts = tuple(name for name in recipe.calibration if name not in folders)
    for_decoder = recipe.model_copy(update={"calibration": texts})
    # The lengths are settled first, so that a bad one is refused before any photo is encoded.
    policy = toolchain.decoder_policy(recipe, source.is_quantized)
    context_length = decoder_settings(source, policy, recipe, vision.layout).context_length

    photos = build_photos(Path(folders[0]) if folders else None)
    origin = Origin(name=source.source.name, revision=source.source.revision)
    encoder = PhotoNetwork(vision, photos, NpuWeights.into_stream, origin, context_length)
    program = decoder_program(
        source, for_decoder, toolchain, WithPhotos(vision.layout, encoder.sequences, encoder.spliced)
    )
    program.models.insert(0, encoder)
    program.recipe = program.recipe.model_copy(update={"calibration": recipe.calibration, "photos": True})
    program.calibration = program.calibration.changed(samples=len(photos.for_calibration))
    program.warnings += photos.notes
    return program
