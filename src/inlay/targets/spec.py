"""A chip's spec, and how a name or a TOML file becomes one."""

from __future__ import annotations

import difflib
import functools
import json
import os
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_toml

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$")]


class Target(BaseModel):
    """A Qualcomm Hexagon chip."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: _Name
    family: Literal["hexagon"]
    aliases: tuple[_Name, ...] = ()
    soc_model: int = Field(strict=True, ge=1, le=9999)
    htp_arch: int = Field(strict=True, ge=68, le=999)
    vtcm_mb: int = Field(strict=True, ge=1, le=64)
    fp16: StrictBool
    windows: StrictBool = False

    @property
    def has_16_bit_weights(self) -> bool:
        return self.htp_arch >= 73

    @classmethod
    def load(cls, name_or_file: str | os.PathLike[str]) -> Target:
        """The built-in chip of this name or alias, or the spec in a `.toml` file."""
        name = os.fspath(name_or_file)
        if name.lower().endswith(".toml"):
            return _read_spec(Path(name))
        known = {_key(label): chip for chip in built_in_targets() for label in (chip.name, *chip.aliases)}
        if _key(name) in known:
            return known[_key(name)]
        nearest = difflib.get_close_matches(_key(name), known, n=5, cutoff=0.0)
        names = list(dict.fromkeys(known[key].name for key in nearest))[:3]
        raise InputError(
            f'there is no target "{name}". The nearest are {", ".join(names)}.',
            "see `inlay targets` for them all, or give a .toml file that describes your chip",
        )

    def to_toml(self) -> str:
        # Names hold no character that JSON and TOML would write differently.
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.model_dump().items())


@functools.cache
def built_in_targets() -> tuple[Target, ...]:
    table = tomllib.loads(resources.files(__package__).joinpath("hexagon.toml").read_text(encoding="utf-8"))
    return tuple(Target.model_validate(chip) for chip in table["chip"])


def _key(name: str) -> str:
    """Make "Snapdragon 8+ Gen 1", "snapdragon-8-plus-gen-1" and "8+gen1" one name."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("+", "plus")).removeprefix("snapdragon")


def _read_spec(path: Path) -> Target:
    next_step = "start from the spec that `inlay targets NAME --toml` prints"
    try:
        return Target.model_validate(read_toml(path, next_step))
    except ValidationError as error:
        raise InputError(f"in {path}, {describe_invalid(error)}.", next_step) from None
