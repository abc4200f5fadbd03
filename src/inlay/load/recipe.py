"""A recipe: every option of a build, as a TOML file."""

from __future__ import annotations

import fnmatch
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, FiniteFloat, StrictInt, ValidationError, model_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import read_toml
from inlay.load.media.preprocessing import Preprocessing
from inlay.results import Precision


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _numbers(given: object) -> object:
    return given if isinstance(given, list | tuple) else [given]


def _assignments(given: object) -> object:
    """Turn a table of names and numbers into what `--shape` and `--set` take."""
    if not isinstance(given, dict):
        return _listed(given)
    sizes = {name: each if isinstance(each, list | tuple) else [each] for name, each in given.items()}
    return [f"{name}={','.join(map(str, each))}" for name, each in sizes.items()]


def _as_viewed(given: object) -> object:
    """Preprocessing that the user describes takes a transparent photo as a viewer shows it."""
    return {"transparency": "on_white", **given} if isinstance(given, dict) else given


_Texts = Annotated[tuple[str, ...], BeforeValidator(_listed)]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NodeChoice(_Table):
    match: str = "*"
    op: str | None = None
    precision: Precision | None = None
    place: Literal["cpu"] | None = None

    @model_validator(mode="after")
    def _says_one_thing(self) -> Self:
        if (self.precision is None) == (self.place is None):
            raise ValueError('it needs either a precision, or place = "cpu"')
        return self

    def covers(self, name: str, op_type: str) -> bool:
        return self.op in (None, op_type) and (name == self.match or fnmatch.fnmatchcase(name, self.match))


class Cut(_Table):
    inputs: _Texts = ()
    outputs: _Texts = ()
    at: _Texts = ()
    shapes: Annotated[tuple[str, ...], BeforeValidator(_assignments)] = ()  # of those `inputs` that have none


class Recipe(_Table):
    model: _Texts = ()
    revision: _Texts = ()  # the hub's commit for each model, or "" for its newest
    adapter: str | None = None
    adapter_revision: str | None = None
    target: str | dict[str, Any] | None = None
    output: str | None = None
    task: str | None = None  # With none, the model's own files decide.
    backend: str = "npu"
    precision: str = "auto"
    min_sqnr: FiniteFloat | None = None
    calibration: _Texts = ()
    shape: Annotated[tuple[str, ...], BeforeValidator(_assignments)] = ()
    set: Annotated[tuple[str, ...], BeforeValidator(_assignments)] = ()  # the inputs that become constants
    bits_per_weight: FiniteFloat | None = None
    context_length: Annotated[tuple[StrictInt, ...], BeforeValidator(_numbers)] = ()
    prefill_length: StrictInt | None = None
    draft_length: StrictInt | None = None
    images: Annotated[Preprocessing | None, BeforeValidator(_as_viewed)] = None
    cut: Cut = Cut()
    nodes: tuple[NodeChoice, ...] = ()

    @classmethod
    def read(cls, path: Path) -> Recipe:
        """Read a recipe file, whose paths count from its own folder."""
        next_step = "compare it with the recipe.toml of any bundle"
        document = {key.replace("-", "_"): value for key, value in read_toml(path, next_step).items()}
        try:
            recipe = cls.model_validate(document)
        except ValidationError as error:
            raise InputError(f"in {path}, {describe_invalid(error)}.", next_step) from None

        def beside(name: str) -> str:
            return str(path.parent / Path(name).expanduser())

        def is_local(name: str) -> bool:
            return "/" not in name or name.startswith(".") or Path(beside(name.partition("/")[0])).exists()

        target = recipe.target
        return recipe.model_copy(
            update={
                "model": tuple(beside(name) if is_local(name) else name for name in recipe.model),
                "adapter": beside(recipe.adapter) if recipe.adapter and is_local(recipe.adapter) else recipe.adapter,
                "target": beside(target) if isinstance(target, str) and target.lower().endswith(".toml") else target,
                "output": recipe.output and beside(recipe.output),
                "calibration": tuple(map(beside, recipe.calibration)),
            }
        )

    def overridden(self, **options: object) -> Recipe:
        """Options that are None or empty leave the recipe's own."""
        given = {name: value for name, value in options.items() if value is not None and value != ()}
        stale = {pinned for name, pinned in (("model", "revision"), ("adapter", "adapter_revision")) if name in given}
        kept = self.model_dump(exclude_none=True, exclude=stale)
        try:
            return Recipe.model_validate(kept | given)
        except ValidationError as error:
            raise InputError(f"among the options, {describe_invalid(error)}.", "correct it") from None

    def revision_of(self, index: int) -> str | None:
        return self.revision[index] or None if index < len(self.revision) else None
