"""A chip's spec, and how a name or a TOML file becomes one."""

from __future__ import annotations

import difflib
import functools
import json
import os
import re
import tomllib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError, model_validator

from inlay.errors import InputError, describe_invalid
from inlay.files import read_toml

_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9 ._+-]{0,63}$")]
_Count = Annotated[int, Field(strict=True, ge=1, le=1024)]
_Kibibytes = Annotated[int, Field(strict=True, ge=1, le=2**22)]
_ETHOS_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}
_FROM_A_PRINTED_SPEC = "start from the spec that `inlay targets NAME --toml` prints"


class UnknownTargetError(InputError):
    pass


class Target(BaseModel):
    """A chip. Each family adds its own fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: _Name
    family: str
    aliases: tuple[_Name, ...] = ()

    @classmethod
    def load(cls, name_or_file: str | os.PathLike[str]) -> Chip:
        """The built-in chip of this name or alias, or the spec in a `.toml` file."""
        name = os.fspath(name_or_file)
        if name.lower().endswith(".toml"):
            return parse_spec(read_toml(Path(name).expanduser(), _FROM_A_PRINTED_SPEC), name)
        known = {_key(label): chip for chip in built_in_targets() for label in (chip.name, *chip.aliases)}
        if _key(name) in known:
            return known[_key(name)]
        for other in _table("neutron.toml")["other"]:
            if _key(other["name"]) == _key(name):
                raise InputError(
                    f"{name}: {_other_neutron(other['variant'], other.get('hw_version'))}.", "choose imxrt700"
                )
        nearest = difflib.get_close_matches(_key(name), known, n=5, cutoff=0.0)
        names = list(dict.fromkeys(known[key].name for key in nearest))[:3]
        raise UnknownTargetError(
            f'there is no target "{name}". The nearest are {", ".join(names)}.',
            "see `inlay targets` for them all, or give a .toml file that describes your chip",
        )

    def to_toml(self) -> str:
        # Names hold no character that JSON and TOML would write differently.
        return "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.model_dump().items())


class Hexagon(Target):
    """Qualcomm's HTP."""

    family: Literal["hexagon"]
    soc_model: int = Field(strict=True, ge=1, le=9999)
    htp_arch: int = Field(strict=True, ge=68, le=999)
    vtcm_mb: int = Field(strict=True, ge=1, le=64)
    fp16: StrictBool
    windows: StrictBool = False

    @property
    def has_16_bit_weights(self) -> bool:
        return self.htp_arch >= 73


class Neutron(Target):
    """NXP's eIQ Neutron."""

    family: Literal["neutron"]
    variant: Literal["Neutron-C", "Neutron-S"]
    hw_version: str = Field(pattern=r"^N\d$")
    num_units: _Count
    num_pipes: _Count
    num_macs: _Count
    converter_version: str = Field(default="3.2.0", pattern=r"^(SDK_)?\d{1,4}[._]\d{1,4}[\w.+-]{0,24}$")
    sram_kb: _Kibibytes
    flash_kb: _Kibibytes

    @model_validator(mode="after")
    def _has_known_rules(self) -> Self:
        if (self.variant, self.hw_version) != ("Neutron-C", "N3"):
            raise ValueError(_other_neutron(self.variant, self.hw_version))
        return self

    @property
    def has_new_flow(self) -> bool:
        """The converter's MLIR flow is its only one from 3.1.2. Before 3.0, versions were a year and a month."""
        version = tuple(map(int, re.findall(r"\d+", self.converter_version)))
        return (3, 1, 2) <= version < (20,)


class EthosU(Target):
    """Arm's Ethos-U, in one of the systems of Vela's own `Arm/vela.ini`."""

    family: Literal["ethos-u"]
    core: Literal["u55", "u65", "u85"]
    num_macs: int = Field(strict=True)
    system_config: str = Field(pattern=r"^\w{1,64}$")
    memory_mode: str = Field(pattern=r"^\w{1,64}$")
    sram_kb: _Kibibytes
    flash_kb: _Kibibytes

    @model_validator(mode="after")
    def _is_made(self) -> Self:
        if self.num_macs not in _ETHOS_MACS[self.core]:
            sizes = ", ".join(map(str, _ETHOS_MACS[self.core]))
            raise ValueError(f'"num_macs" is {self.num_macs}, and an Ethos-{self.core.upper()} has one of {sizes}')
        return self


Micro = Neutron | EthosU  # Their compilers take an int8 TFLite file.
Chip = Hexagon | Neutron | EthosU
_FAMILIES: dict[str, type[Chip]] = {"hexagon": Hexagon, "neutron": Neutron, "ethos-u": EthosU}


def parse_spec(spec: Mapping[str, Any], where: str) -> Chip:
    family = spec.get("family")
    if not isinstance(family, str) or family not in _FAMILIES:
        found = "missing" if family is None else repr(family)[:40]
        raise InputError(f'in {where}, "family" is {found}.', f"set it to one of {', '.join(_FAMILIES)}")
    try:
        return _FAMILIES[family].model_validate(spec)
    except ValidationError as error:
        raise InputError(f"in {where}, {describe_invalid(error)}.", _FROM_A_PRINTED_SPEC) from None


@functools.cache
def built_in_targets() -> tuple[Chip, ...]:
    files = ("hexagon.toml", "neutron.toml", "ethos_u.toml")
    return tuple(parse_spec(chip, file) for file in files for chip in _table(file)["chip"])


def _table(file: str) -> dict[str, Any]:
    return tomllib.loads(resources.files(__package__).joinpath(file).read_text(encoding="utf-8"))


def _other_neutron(variant: str, hw_version: str | None) -> str:
    what = f'its "variant" is {variant}' + (f' and its "hw_version" {hw_version}' if hw_version else "")
    return f"{what}, and operator rules are published only for Neutron-C with N3"


def _key(name: str) -> str:
    """Make "Snapdragon 8+ Gen 1", "snapdragon-8-plus-gen-1" and "8+gen1" one name."""
    return re.sub(r"[^a-z0-9]", "", name.lower().replace("+", "plus")).removeprefix("snapdragon")
