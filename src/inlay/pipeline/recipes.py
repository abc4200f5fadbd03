"""Join a recipe file and a caller's options, and record the recipe that rebuilds a bundle."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from inlay.backends.registry import Target, find_target, parse_spec
from inlay.bundle.manifest import Origin
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.recipe import Recipe
from inlay.targets.spec import Chip
from inlay.tasklib.recipes import recipe_class

TargetOption = PathLike | Target
ShapeOption = str | Sequence[str] | Mapping[str, Sequence[int] | int]

FixedInputs = str | Sequence[str] | Mapping[str, Sequence[float] | float]


class TorchModule(Protocol):
    """An `nn.Module`, which cannot be named where PyTorch is not installed."""

    training: bool


def gather(file: PathLike | None, **options: object) -> Recipe:
    """The recipe of the file, if there is one, with the options that were given over it."""
    if file is None:
        recipe = recipe_class()()
    else:
        recipe = recipe_class().read(Path(file).expanduser())
    recipe = recipe.overridden(**{name: _plain(value) for name, value in options.items()})
    if not recipe.model:
        raise InputError("no model is named.", "name an .onnx file, a folder or a hub model, here or in the recipe")
    return recipe


def _plain(value: object) -> object:
    if isinstance(value, Target):
        return value.model_dump()
    if isinstance(value, list | tuple):
        return tuple(_plain(item) for item in value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value


def target_of(recipe: Recipe) -> Chip:
    if recipe.target is None:
        raise InputError("no target is named.", "add --target CHIP; `inlay targets` lists them")
    if isinstance(recipe.target, str):
        return find_target(recipe.target)
    return parse_spec(recipe.target, "the recipe's target")


def recorded(recipe: Recipe, sources: Sequence[Origin]) -> dict[str, Any]:
    """The recipe as a bundle keeps it: it works from any folder, and pins each hub model's commit."""
    revisions = tuple(source.revision or "" for source in sources)
    if not any(revisions):
        revisions = ()
    settled = {
        "model": tuple(source.name for source in sources),
        "revision": revisions,
        "calibration": tuple(str(Path(name).expanduser().resolve()) for name in recipe.calibration),
    }
    recipe = recipe.model_copy(update=settled)
    document = recipe.model_dump(mode="json", exclude_defaults=True, exclude={"output", "target"})

    # Defaults may change, so those that shaped this bundle are spelled out.
    document["precision"] = recipe.precision
    if recipe.images:
        document["images"] = recipe.images.model_dump(mode="json", exclude_none=True)
    return document
