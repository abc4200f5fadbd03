"""Build for a Neutron. With no converter the bundle is still written, and `inlay compile` finishes it."""

from dataclasses import replace
from pathlib import Path

from inlay.backends.micro.compiled_file import uncompiled_estimate
from inlay.backends.micro.int8_file import Int8Policy
from inlay.backends.micro.toolchain import MicroToolchain
from inlay.backends.neutron import compile as converter
from inlay.backends.neutron.rules import new_flow, old_flow
from inlay.backends.neutron.spec import Neutron
from inlay.errors import VendorError
from inlay.results import GraphEstimate


class NeutronToolchain(MicroToolchain):
    chip: Neutron
    npu_name = "Neutron"

    def __init__(self, chip: Neutron) -> None:
        rules = new_flow.RULES if chip.has_new_flow else old_flow.RULES
        super().__init__(chip, rules, "NXP's converter", channel_multiple=1 if chip.has_new_flow else chip.num_macs)
        self.policy = Int8Policy(chip, frozenset({"GlobalAveragePool", "ReduceMean"}), centres_products=True)
        call = "AddCustom(tflite::GetString_NEUTRON_GRAPH(), tflite::Register_NEUTRON_GRAPH())"
        self.npu_registration = {"NeutronGraph": call}

    def compiler_version(self) -> dict[str, str]:
        return {converter.PACKAGE: version} if (version := converter.version()) else {}

    def require_installed(self) -> None:
        if not converter.version():
            raise VendorError("NXP's converter is not installed.", f"{converter.INSTALL}, beside Inlay")

    def run_compiler(self, source: Path, destination: Path) -> tuple[GraphEstimate, dict[str, str]]:
        sizes = uncompiled_estimate(source)
        fits_sram = (sizes.sram_bytes or 0) + (sizes.flash_bytes or 0) <= self.chip.sram_kb * 1024
        converter.compile_file(source, destination, self.chip, fetches_weights=not fits_sram)
        return replace(sizes, flash_bytes=destination.stat().st_size), {}

    def estimate_note(self) -> str:
        return "There is no estimate of cycles for Neutron. SRAM is the activations' peak, and flash the file's size."

    def uncompiled_warnings(self, *, in_check: bool) -> list[str]:
        if in_check:
            return ["Placement follows published rules, and was not confirmed by NXP's converter."]
        return [
            "NXP's converter is not installed, so the bundle is not compiled, and its placement follows published "
            "rules. Install eiq_neutron_sdk from NXP, and finish with `inlay compile`."
        ]
