"""The spec of a chip with NXP's Neutron NPU."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from inlay.backends.registry import Target
from inlay.targets.spec import Kibibytes

_Count = Annotated[int, Field(strict=True, ge=1, le=1024)]


class Neutron(Target):
    """NXP's eIQ Neutron."""

    family: Literal["neutron"]
    variant: Literal["Neutron-C", "Neutron-S"]
    hw_version: str = Field(pattern=r"^N\d$")
    num_units: _Count
    num_pipes: _Count
    num_macs: _Count
    converter_version: str = Field(default="3.2.0", pattern=r"^(SDK_)?\d{1,4}[._]\d{1,4}[\w.+-]{0,24}$")
    sram_kb: Kibibytes
    flash_kb: Kibibytes

    @model_validator(mode="after")
    def _has_known_rules(self) -> Self:
        if (self.variant, self.hw_version) != ("Neutron-C", "N3"):
            raise ValueError(why_unsupported(self.variant, self.hw_version))
        return self

    @property
    def has_new_flow(self) -> bool:
        """The converter's MLIR flow is its only one from 3.1.2. Before 3.0, versions were a year and a month."""
        version = tuple(int(number) for number in re.findall(r"\d+", self.converter_version))
        return (3, 1, 2) <= version < (20,)


def why_unsupported(variant: str, hw_version: str | None) -> str:
    what = f'its "variant" is {variant}'
    if hw_version:
        what += f' and its "hw_version" {hw_version}'
    return f"{what}, and operator rules are published only for Neutron-C with N3"
