"""A recipe has the options of every task, and a task takes only its own."""

import functools
from pathlib import Path
from typing import Any

from pydantic import create_model
from pydantic.fields import FieldInfo

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import known_fields
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.options import Flag
from inlay.load.recipe import BuildSubject, Recipe
from inlay.tasklib.registry import tasks
from inlay.tasklib.task import Task


def option_fields() -> dict[str, FieldInfo]:
    """Every option that any task takes, by name."""
    fields: dict[str, FieldInfo] = {}
    for task in tasks():
        fields |= task.options.model_fields
    return fields


def flag_of(field: FieldInfo) -> Flag | None:
    for annotation in field.metadata:
        if isinstance(annotation, Flag):
            return annotation
    return None


def flag_name(option: str) -> str:
    """How the command line spells an option."""
    return "--" + option.replace("_", "-")


@functools.cache
def recipe_class() -> type[Recipe]:
    added: dict[str, Any] = {}
    for name, field in option_fields().items():
        if name not in Recipe.model_fields:
            added[name] = (field.annotation, field)
    return create_model("Recipe", __base__=Recipe, **added)


def recipe_of(bundle: Bundle) -> Recipe:
    """The recipe that built the bundle, without the settings that a later release added."""
    return bundle.parse(recipe_class(), known_fields(recipe_class(), bundle.manifest.recipe))


def calibration_still_there(bundle: Bundle) -> list[str]:
    """The files and folders that the bundle was calibrated on, if they have not moved."""
    return [name for name in recipe_of(bundle).calibration if Path(name).exists()]


def seen_before(bundle: Bundle, data: PathLike) -> list[str]:
    """A warning, if the bundle is to be verified on what it was calibrated on."""
    if str(Path(data).expanduser().resolve()) in recipe_of(bundle).calibration:
        return ["These are the calibration samples; others, given with --input, are a fairer test."]
    return []


def refuse_options_of_others(task: Task, recipe: Recipe) -> None:
    """Such an option would otherwise be ignored."""
    for name in recipe.model_dump(exclude_defaults=True):
        if name in BuildSubject.model_fields or name in task.options.model_fields:
            continue
        if flag_of(option_fields()[name]):
            option = flag_name(name)
        else:
            option = f'"{name}" in its recipe'
        takers = [other.name for other in tasks() if name in other.options.model_fields]
        raise InputError(f"{task.subject} does not take {option}.", f"leave it out; it is for {', '.join(takers)}")
