"""Arm's Ethos-U, through Vela."""

from __future__ import annotations

from typing import TYPE_CHECKING

from inlay.backends.ethos_u.spec import EthosU
from inlay.backends.micro import MicroBackend

if TYPE_CHECKING:
    from inlay.backends.toolchain import Toolchain


class EthosUBackend(MicroBackend[EthosU]):
    family = "ethos-u"
    spec = EthosU
    rank = 2
    packages = ("ai-edge-litert", "ethos-u-vela", "tflite-micro")

    def columns(self, chip: EthosU) -> dict[str, str]:
        return {
            "Ethos": chip.core,
            "MACs": str(chip.num_macs),
            "system": chip.system_config,
            "memory mode": chip.memory_mode,
            "SRAM": f"{chip.sram_kb:,} KiB",
            "flash": f"{chip.flash_kb:,} KiB",
        }

    def toolchain(self, chip: EthosU) -> Toolchain:
        from inlay.backends.ethos_u.toolchain import VelaToolchain

        return VelaToolchain(chip)


BACKEND = EthosUBackend()
