"""Settle what a published model's files know and a lone graph does not: its shapes and its preprocessing."""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.values import known_sizes, name_of
from inlay.load.media.library_size import Size
from inlay.load.models.image_processors import stated_images
from inlay.load.models.opened import Opened
from inlay.load.models.pretrained import IMAGE_PROCESSORS, Pretrained
from inlay.load.models.stated_images import StatedImages
from inlay.load.pytorch.messages import PIXELS, Wanted
from inlay.load.recipe import Recipe
from inlay.rewrite.shapes import parse_shapes
from inlay.tasklib.networks.photos import typical_size

# A model that is built as plain tensors takes a text of this many tokens, or a recording of this many seconds.
_TOKENS = 128
_SECONDS = 5


def wanted_of(model: Pretrained, recipe: Recipe) -> Wanted:
    """What plain tensors need of a published model. One that is ONNX already is taken as it is."""
    if model.onnx:
        return Wanted()
    if model.takes_images:
        return wanted_photos(model, recipe, ())
    # If a model of sound has a tokenizer, that is for what it writes.
    if _sampling_rate(model):
        return Wanted()
    if model.takes_text:
        return Wanted(takes="text")
    raise InputError(
        f"{model.name} has no processor of photos, sound or text, so Inlay does not know what it takes.",
        "export it yourself: as ONNX or .pt2, or with inlay.build(module, example_inputs=...)",
    )


def wanted_photos(model: Pretrained, recipe: Recipe, outputs: tuple[str, ...]) -> Wanted:
    """A processor that Inlay cannot follow is refused here, before the slow export, unless the user describes it."""
    size = _given_size(recipe)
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


def _given_size(recipe: Recipe) -> tuple[int, int] | None:
    """The height and the width that --shape gives the photo, if it gives any."""
    shapes, *other_sets = parse_shapes(recipe.shape)
    shape = shapes.get(PIXELS)
    is_one_photo = shape is None or (len(shape) == 4 and shape[0] == 1)
    if other_sets or not is_one_photo:
        raise InputError(
            "a published vision model is built for one photo of one size.", f"give --shape {PIXELS}=1,3,H,W"
        )
    if shape is None:
        return None
    return shape[2], shape[3]


def with_own_images(opened: Opened, recipe: Recipe) -> Recipe:
    """The recipe with the model's own preprocessing and size, where the user has given none."""
    stated = opened.about.images
    if stated is None:
        return recipe
    pixels = opened.model.graph.inputs[0]
    if pixels.shape is None or len(pixels.shape) != 4:
        raise InputError(f'input "{pixels.name}" of {opened.file.name} is not a batch of images.', "add --task tensors")
    shape = parse_shapes(recipe.shape)[0].get(name_of(pixels))
    if shape is None:
        shape = _usual_shape(pixels, stated, recipe)
        recipe = recipe.model_copy(update={"shape": (*recipe.shape, _spelled(pixels, shape))})
    images = recipe.images or stated.at((shape[2], shape[3]))
    return recipe.model_copy(update={"images": images})


def with_stated_size(opened: Opened, size: Size | None, recipe: Recipe) -> Recipe:
    """The recipe with a shape for one photo, where a lone file leaves that open and the user has given none."""
    pixels = opened.model.graph.inputs[0]
    sizes = known_sizes(pixels)
    if recipe.shape or sizes is None or len(sizes) != 4 or None not in sizes:
        return recipe
    usual = [1, 3, *(size or (None, None))]
    shape = [fixed or other for fixed, other in zip(sizes, usual, strict=True)]
    if None in shape:
        return recipe
    return recipe.model_copy(update={"shape": (_spelled(pixels, shape),)})


def _usual_shape(pixels: ir.Value, stated: StatedImages, recipe: Recipe) -> tuple[int, ...]:
    """The sizes that the graph fixes, and for the others those of one typical photo."""
    shape = [1, 3, *typical_size(stated, recipe)]
    for axis, size in enumerate(pixels.shape or ()):
        if isinstance(size, int) and size > 0:
            shape[axis] = size
    return tuple(shape)


def with_lengths(opened: Opened, recipe: Recipe, lengths: Sequence[int] = (_TOKENS,)) -> Recipe:
    """The recipe with a shape for each length of text, unless it has shapes. A length that the model fixes wins."""
    if recipe.shape:
        return recipe
    inputs = opened.model.graph.inputs
    fixed_lengths = []
    for value in inputs:
        if value.shape is None or len(value.shape) != 2:
            return recipe
        length = value.shape[1]
        if isinstance(length, int) and length > 0:
            fixed_lengths.append(length)
    if fixed_lengths:
        lengths = fixed_lengths[:1]

    shapes = []
    for length in lengths:
        for value in inputs:
            shapes.append(_spelled(value, (1, length)))
    return recipe.model_copy(update={"shape": tuple(shapes)})


def with_duration(model: Pretrained, opened: Opened, recipe: Recipe) -> Recipe:
    """The recipe with a shape for a checkpoint that takes a recording's samples, unless it has shapes."""
    if model.onnx:
        return recipe
    rate = _sampling_rate(model)
    if not rate:
        return recipe
    return with_lengths(opened, recipe, [_SECONDS * rate])


def _sampling_rate(model: Pretrained) -> int | None:
    # A feature extractor has its settings in a file of its own, or under a key of the whole processor's file.
    own_file, processor_file = IMAGE_PROCESSORS
    own_settings = model.settings(own_file)
    extractor = model.settings(processor_file).get("feature_extractor") or own_settings
    if not isinstance(extractor, dict):
        return None
    rate = extractor.get("sampling_rate")
    if not isinstance(rate, int):
        return None
    return rate


def _spelled(value: ir.Value, shape: Sequence[int | None]) -> str:
    return f"{value.name}={','.join(map(str, shape))}"
