"""Find the task that a recipe's models are for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.load.models.network import find_network, names_a_file
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.signatures import by_signature
from inlay.load.models.stated_task import stated_task
from inlay.load.options import Cut
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import holds_arrays
from inlay.rewrite.shapes import parse_shapes
from inlay.tasklib.registry import tasks
from inlay.tasklib.task import Task


@dataclass(frozen=True)
class Match:
    task: Task
    # What the task has found, and not yet read.
    found: Sequence[Any]
    # It names the task, if the model's own files do.
    recipe: Recipe


def match_task(recipe: Recipe) -> Match:
    if not recipe.task:
        recipe = recipe.overridden(task=_named_by_its_files(recipe))
    candidates = [task for task in tasks() if recipe.task in (None, task.name)]
    if not candidates:
        names = ", ".join(task.name for task in tasks())
        raise InputError(f'there is no task "{recipe.task}".', f"use one of {names}")

    # The last takes any model, if only to explain why it is of no known kind.
    for task in candidates:
        found = task.tools().match(recipe)
        if found is not None:
            return Match(task, found, recipe)
    raise InputError(f"{recipe.model[0]} is not a model for the task {recipe.task}.", "leave out --task")


def _named_by_its_files(recipe: Recipe) -> str | None:
    if len(recipe.model) != 1:
        return None
    if names_a_file(recipe.model[0], recipe.revision_of(0)):
        return _named_by_a_lone_file(recipe)
    model = find_pretrained(recipe.model[0], recipe.revision_of(0))
    if model is None:
        return None

    # Whoever gives an ONNX model shapes, fixed inputs, cuts or arrays has a use for its tensors as they are.
    has_arrays = any(holds_arrays(Path(name).expanduser()) for name in recipe.calibration)
    if recipe.cut != Cut() or (model.onnx and (recipe.shape or recipe.set or has_arrays)):
        return None

    for task in tasks():
        if task.suits(model):
            return task.name
    return None


def _named_by_a_lone_file(recipe: Recipe) -> str | None:
    """Whoever cuts it, fixes its inputs, or builds it for several photos or shapes, has a use for its tensors."""
    shapes, *other_sets = parse_shapes(recipe.shape)
    has_a_batch = any(shape[0] != 1 for name, shape in shapes.items() if len(shape) == 4 or name == "batch")
    if recipe.cut != Cut() or recipe.set or other_sets or has_a_batch:
        return None
    file = find_network(recipe.model[0], recipe.revision_of(0))
    if file is None:
        return None
    file, *other_signatures = by_signature([file], recipe.signature)
    if other_signatures:
        return None
    return stated_task(file).task
