"""The spec of a chip with Arm's Ethos-U NPU."""

from typing import Literal, Self

from pydantic import Field, model_validator

from inlay.backends.registry import Target
from inlay.targets.spec import Kibibytes

_ETHOS_MACS = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}


class EthosU(Target):
    """Arm's Ethos-U, in one of the systems of Vela's own `Arm/vela.ini`."""

    family: Literal["ethos-u"]
    core: Literal["u55", "u65", "u85"]
    num_macs: int = Field(strict=True)
    system_config: str = Field(pattern=r"^\w{1,64}$")
    memory_mode: str = Field(pattern=r"^\w{1,64}$")
    sram_kb: Kibibytes
    flash_kb: Kibibytes
    # The operators that stay on the CPU then run on LiteRT. In firmware they run on TensorFlow Lite Micro.
    runs_linux: bool = Field(default=False, strict=True)

    @model_validator(mode="after")
    def _has_a_size_that_arm_offers(self) -> Self:
        if self.num_macs not in _ETHOS_MACS[self.core]:
            sizes = ", ".join(str(size) for size in _ETHOS_MACS[self.core])
            raise ValueError(f'"num_macs" is {self.num_macs}, and an Ethos-{self.core.upper()} has one of {sizes}')
        return self
