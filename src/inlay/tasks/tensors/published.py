"""Settle what a published model's files know and a lone graph does not: its shapes and its preprocessing."""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.values import name_of
from inlay.load.opened import Opened
from inlay.load.pretrained import Pretrained
from inlay.load.pytorch.messages import PIXELS, Wanted
from inlay.load.recipe import Recipe
from inlay.rewrite.shapes import parse_shapes

_TOKENS = 128  # of a text model that is built as plain tensors


def wanted_of(model: Pretrained, recipe: Recipe) -> Wanted:
    """What plain tensors need of a published model. One that is ONNX already is taken as it is."""
    if model.onnx:
        return Wanted()
    if model.takes_images:
        return wanted_photos(recipe, ())
    if model.takes_text:
        return Wanted(takes="text")
    raise InputError(
        f"{model.name} has no image processor and no tokenizer, so Inlay does not know what it takes.",
        "export it yourself: as ONNX or .pt2, or with inlay.build(module, example_inputs=...)",
    )


def wanted_photos(recipe: Recipe, outputs: tuple[str, ...]) -> Wanted:
    first, *others = parse_shapes(recipe.shape)
    if others or len(shape := first.get(PIXELS, (1, 1, 0, 0))) != 4 or shape[0] != 1:
        raise InputError(
            "a published vision model is built for one photo of one size.", f"give --shape {PIXELS}=1,3,H,W"
        )
    size = (shape[2], shape[3]) if PIXELS in first else None
    return Wanted(takes="photos", outputs=outputs, image_size=size, reads_preprocessing=not (recipe.images and size))


def with_own_images(opened: Opened, recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe with the model's own preprocessing and size, where the user has given none, and warnings."""
    if (stated := opened.about.images) is None:
        return recipe, []
    pixels = opened.model.graph.inputs[0]
    declared = [size if isinstance(size, int) and size > 0 else None for size in pixels.shape or ()]
    if len(declared) != 4:
        raise InputError(f'input "{pixels.name}" of {opened.file.name} is not a batch of images.', "add --task tensors")
    usual = (1, 3, *stated.size)
    given = parse_shapes(recipe.shape)[0].get(name_of(pixels))
    shape = given or tuple(size or other for size, other in zip(declared, usual, strict=True))
    warnings = [
        f"The model's library keeps each photo's aspect, and the NPU needs one size, so photos are stretched to "
        f"{shape[3]}x{shape[2]}. For photos of one aspect, add --shape {pixels.name}=1,3,HEIGHT,WIDTH."
    ] * (stated.keeps_aspect and not given)
    spelled = () if given else (_spelled(pixels, shape),)
    settled = {"images": recipe.images or stated.at((shape[2], shape[3])), "shape": (*recipe.shape, *spelled)}
    return recipe.model_copy(update=settled), warnings


def with_lengths(opened: Opened, recipe: Recipe, lengths: Sequence[int] = (_TOKENS,)) -> Recipe:
    """The recipe with a shape for each length of text, unless it has shapes or the model fixes them."""
    inputs = opened.model.graph.inputs
    if recipe.shape or any(each.shape is None or len(each.shape) != 2 for each in inputs):
        return recipe
    fixed = [size for each in inputs for size in (each.shape or ())[1:] if isinstance(size, int) and size > 0]
    shapes = (_spelled(each, (1, length)) for length in fixed[:1] or lengths for each in inputs)
    return recipe.model_copy(update={"shape": tuple(shapes)})


def _spelled(value: ir.Value, shape: Sequence[int]) -> str:
    return f"{value.name}={','.join(map(str, shape))}"
