"""NXP's Neutron, through its converter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from inlay.backends.micro import MicroBackend
from inlay.backends.neutron import compile as converter
from inlay.backends.neutron.spec import Neutron, why_unsupported
from inlay.errors import InputError
from inlay.targets.spec import Chip

if TYPE_CHECKING:
    from inlay.backends.toolchain import Toolchain


class NeutronBackend(MicroBackend[Neutron]):
    family = "neutron"
    spec = Neutron
    rank = 1
    packages = ("ai-edge-litert", "tflite-micro")

    def columns(self, chip: Neutron) -> dict[str, str]:
        return {
            "Neutron": f"{chip.variant} {chip.hw_version}",
            "units": str(chip.num_units),
            "pipes": str(chip.num_pipes),
            "MACs": str(chip.num_macs),
            "converter": chip.converter_version,
            "SRAM": f"{chip.sram_kb:,} KiB",
            "flash": f"{chip.flash_kb:,} KiB",
        }

    def toolchain(self, chip: Neutron) -> Toolchain:
        from inlay.backends.neutron.toolchain import NeutronToolchain

        return NeutronToolchain(chip)

    def unsupported(self) -> dict[str, InputError]:
        errors = {}
        for chip in self.table["other"]:
            name = chip["name"]
            reason = why_unsupported(chip["variant"], chip.get("hw_version"))
            errors[name] = InputError(f"{name}: {reason}.", "choose imxrt700")
        return errors

    def installed_spec(self, name: str, built_in: Chip | None) -> dict[str, Any] | None:
        if built_in is None:
            could_be_a_neutron = name.isascii() and name.isalnum()
        else:
            could_be_a_neutron = isinstance(built_in, Neutron)
            name = built_in.name
        if not could_be_a_neutron or not converter.version():
            return None
        spec = converter.read_spec([name])
        if spec is None:
            return None
        # The converter does not know the sizes of memory.
        defaults = built_in or self.chips[0]
        return defaults.model_dump() | spec


BACKEND = NeutronBackend()
