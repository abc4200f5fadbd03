"""Settle what a published model's files know and a lone graph does not: its shapes and its preprocessing."""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.values import name_of
from inlay.load.models.image_processors import stated_images
from inlay.load.models.opened import Opened
from inlay.load.models.pretrained import IMAGE_PROCESSORS, Pretrained
from inlay.load.models.stated_images import StatedImages
from inlay.load.pytorch.messages import PIXELS, Wanted
from inlay.load.recipe import Recipe
from inlay.rewrite.shapes import parse_shapes
from inlay.tasklib.networks.photos import typical_size

_TOKENS = 128  # of a text model that is built as plain tensors
_SECONDS = 5  # of a model of sound, likewise


def wanted_of(model: Pretrained, recipe: Recipe) -> Wanted:
    """What plain tensors need of a published model. One that is ONNX already is taken as it is."""
    if model.onnx:
        return Wanted()
    if model.takes_images:
        return wanted_photos(model, recipe, ())
    if _sampling_rate(model):  # Its tokenizer, if it has one, is for what it writes.
        return Wanted()
    if model.takes_text:
        return Wanted(takes="text")
    raise InputError(
        f"{model.name} has no processor of photos, sound or text, so Inlay does not know what it takes.",
        "export it yourself: as ONNX or .pt2, or with inlay.build(module, example_inputs=...)",
    )


def wanted_photos(model: Pretrained, recipe: Recipe, outputs: tuple[str, ...]) -> Wanted:
    """A processor that Inlay cannot follow is refused here, before the slow export, unless the user describes it."""
    first, *others = parse_shapes(recipe.shape)
    if others or len(shape := first.get(PIXELS, (1, 1, 0, 0))) != 4 or shape[0] != 1:
        raise InputError(
            "a published vision model is built for one photo of one size.", f"give --shape {PIXELS}=1,3,H,W"
        )
    size = (shape[2], shape[3]) if PIXELS in first else None
    try:
        stated = stated_images(model.config, model.image_processor, model.name)
    except InputError:
        if recipe.images is None or not (size or model.onnx):
            raise
        return Wanted(takes="photos", outputs=outputs, image_size=size, reads_preprocessing=False)
    if size is None:
        return Wanted(takes="photos", outputs=outputs, image_size=typical_size(stated, recipe))
    # A bundle's recipe spells out the model's own preprocessing. It asks for the same as its build, to get that export.
    is_stated = recipe.images in (None, stated.at(size))
    return Wanted(takes="photos", outputs=outputs, image_size=size, reads_preprocessing=is_stated)


def with_own_images(opened: Opened, recipe: Recipe) -> Recipe:
    """The recipe with the model's own preprocessing and size, where the user has given none."""
    if (stated := opened.about.images) is None:
        return recipe
    pixels = opened.model.graph.inputs[0]
    if pixels.shape is None or len(pixels.shape) != 4:
        raise InputError(f'input "{pixels.name}" of {opened.file.name} is not a batch of images.', "add --task tensors")
    shape = parse_shapes(recipe.shape)[0].get(name_of(pixels))
    if shape is None:
        shape = _usual_shape(pixels, stated, recipe)
        recipe = recipe.model_copy(update={"shape": (*recipe.shape, _spelled(pixels, shape))})
    return recipe.model_copy(update={"images": recipe.images or stated.at((shape[2], shape[3]))})


def _usual_shape(pixels: ir.Value, stated: StatedImages, recipe: Recipe) -> tuple[int, ...]:
    """The sizes that the graph fixes, and for the others those of one typical photo."""
    shape = [1, 3, *typical_size(stated, recipe)]
    for axis, size in enumerate(pixels.shape or ()):
        if isinstance(size, int) and size > 0:
            shape[axis] = size
    return tuple(shape)


def with_lengths(opened: Opened, recipe: Recipe, lengths: Sequence[int] = (_TOKENS,)) -> Recipe:
    """The recipe with a shape for each length of text, unless it has shapes or the model fixes them."""
    inputs = opened.model.graph.inputs
    if recipe.shape or any(each.shape is None or len(each.shape) != 2 for each in inputs):
        return recipe
    fixed = [size for each in inputs for size in (each.shape or ())[1:] if isinstance(size, int) and size > 0]
    shapes = (_spelled(each, (1, length)) for length in fixed[:1] or lengths for each in inputs)
    return recipe.model_copy(update={"shape": tuple(shapes)})


def with_duration(model: Pretrained, opened: Opened, recipe: Recipe) -> Recipe:
    """The recipe with a shape for a checkpoint that takes a recording's samples, unless it has shapes."""
    rate = None if model.onnx else _sampling_rate(model)
    return with_lengths(opened, recipe, [_SECONDS * rate]) if rate else recipe


def _sampling_rate(model: Pretrained) -> int | None:
    alone, joined = map(model.settings, IMAGE_PROCESSORS)
    extractor = joined.get("feature_extractor") or alone
    rate = extractor.get("sampling_rate") if isinstance(extractor, dict) else None
    return rate if isinstance(rate, int) else None


def _spelled(value: ir.Value, shape: Sequence[int]) -> str:
    return f"{value.name}={','.join(map(str, shape))}"
