"""Find the task that a recipe's models are for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.load.models.pretrained import find_pretrained
from inlay.load.recipe import Cut, Recipe
from inlay.load.samples.dataset import holds_arrays
from inlay.tasklib.registry import tasks
from inlay.tasklib.task import Task


def find_task(recipe: Recipe) -> tuple[Task, Sequence[Any], Recipe]:
    """The task, what it found, and the recipe, which names the task if the model's own files do."""
    recipe = recipe.overridden(task=recipe.task or _named_by_its_files(recipe))
    candidates = [task for task in tasks() if recipe.task in (None, task.name)]
    if not candidates:
        raise InputError(f'there is no task "{recipe.task}".', f"use one of {', '.join(each.name for each in tasks())}")
    for task in candidates:  # The last takes any model, if only to explain why it is of no known kind.
        if (found := task.tools().find(recipe)) is not None:
            if recipe.adapter is not None and not task.merges_adapters:
                raise InputError(f"--adapter is for language models, and this is {task.subject}.", "leave it out")
            return task, found, recipe
    raise InputError(f"{recipe.model[0]} is not a model for the task {recipe.task}.", "leave out --task")


def _named_by_its_files(recipe: Recipe) -> str | None:
    model = find_pretrained(recipe.model[0], recipe.revision_of(0)) if len(recipe.model) == 1 else None
    if model is None:
        return None
    # Whoever gives an ONNX model shapes, fixed inputs, cuts or arrays has a use for its tensors as they are.
    is_by_hand = recipe.shape or recipe.set or any(holds_arrays(Path(each).expanduser()) for each in recipe.calibration)
    if recipe.cut != Cut() or (model.onnx and is_by_hand):
        return None
    return next((task.name for task in tasks() if task.suits(model)), None)
