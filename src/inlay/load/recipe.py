"""A recipe: every option of a build, as a TOML file."""

from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_toml
from inlay.load.options import DecoderOptions, DetectorOptions, OneOrMoreStrings, Table

# A new model or adapter makes the recipe's pinned commit of the old one meaningless.
_PINNED_BY = {"model": "revision", "adapter": "adapter_revision"}


class BuildSubject(Table):
    """What is built, for what and where. The rest of a recipe is options of the task."""

    model: OneOrMoreStrings = ()
    # The hub's commit for each model, or "" for its newest.
    revision: OneOrMoreStrings = ()
    target: str | dict[str, Any] | None = None
    output: str | None = None
    # With none, the model's own files decide.
    task: str | None = None


class Recipe(DecoderOptions, DetectorOptions, BuildSubject):
    """It has the options that shared code reads. `tasklib/recipes.py` adds any that only one task has."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a recipe file, whose paths count from its own folder."""
        next_step = "compare it with the recipe.toml of any bundle"
        document = {key.replace("-", "_"): value for key, value in read_toml(path, next_step).items()}
        try:
            recipe = cls.model_validate(document)
        except ValidationError as error:
            raise InputError(f"in {path}, {describe_invalid(error)}.", next_step) from None

        folder = path.parent
        located: dict[str, object] = {
            "model": tuple(_model_from(folder, name) for name in recipe.model),
            "calibration": tuple(_path_from(folder, name) for name in recipe.calibration),
        }
        if isinstance(recipe.labels, str):
            located["labels"] = _path_from(folder, recipe.labels)
        if recipe.adapter:
            located["adapter"] = _model_from(folder, recipe.adapter)
        if isinstance(recipe.target, str) and recipe.target.lower().endswith(".toml"):
            located["target"] = _path_from(folder, recipe.target)
        if recipe.output:
            located["output"] = _path_from(folder, recipe.output)
        return recipe.model_copy(update=located)

    def overridden(self, **options: object) -> Self:
        """Options that are None or empty leave the recipe's own."""
        fields = self.model_dump(exclude_none=True)
        given = {name: value for name, value in options.items() if value is not None and value != ()}
        for name, pin in _PINNED_BY.items():
            if name in given:
                fields.pop(pin, None)
        try:
            return self.model_validate(fields | given)
        except ValidationError as error:
            raise InputError(f"among the options, {describe_invalid(error)}.", "correct it") from None

    def revision_of(self, index: int) -> str | None:
        if index >= len(self.revision):
            return None
        return self.revision[index] or None


def _path_from(folder: Path, name: str) -> str:
    return str(folder / Path(name).expanduser())


def _model_from(folder: Path, name: str) -> str:
    """A name with a slash is the hub's, unless its first part lies in the folder."""
    first_part, slash, _ = name.partition("/")
    if not slash or name.startswith(".") or Path(_path_from(folder, first_part)).exists():
        return _path_from(folder, name)
    return name
