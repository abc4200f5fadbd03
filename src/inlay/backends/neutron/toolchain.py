"""Build for a Neutron. With no converter the bundle is still written, and `inlay compile` finishes it."""

from pathlib import Path

from inlay.backends.micro.compiled_file import NO_ESTIMATE
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.micro.toolchain import MicroToolchain
from inlay.backends.micro.untouched_rules import untouched_rules
from inlay.backends.neutron import compile as converter
from inlay.backends.neutron.rules import new_flow, old_flow
from inlay.backends.neutron.spec import Neutron
from inlay.errors import VendorError
from inlay.results import GraphEstimate
from inlay.tflite.arena import peak_of_activations
from inlay.tflite.flatbuffer import load


class NeutronToolchain(MicroToolchain):
    chip: Neutron
    npu_name = "Neutron"

    def __init__(self, chip: Neutron) -> None:
        if chip.has_new_flow:
            rules = new_flow.RULES
            channel_multiple = 1
        else:
            rules = old_flow.RULES
            channel_multiple = chip.num_macs
        super().__init__(chip, rules, untouched_rules(), "NXP's converter", channel_multiple)
        means = frozenset({"GlobalAveragePool", "ReduceMean"})
        self.policy = Int8Policy(chip, tied_operators=means, centres_products=True)
        call = "AddCustom(tflite::GetString_NEUTRON_GRAPH(), tflite::Register_NEUTRON_GRAPH())"
        self.npu_registration = {"NeutronGraph": call}

    def compiler_version(self) -> dict[str, str]:
        version = converter.version()
        if not version:
            return {}
        return {converter.PACKAGE: version}

    def require_installed(self) -> None:
        if not converter.version():
            raise VendorError("NXP's converter is not installed.", f"{converter.INSTALL}, beside Inlay")

    def run_compiler(self, source: Path, destination: Path) -> tuple[GraphEstimate, dict[str, str]]:
        needed_bytes = peak_of_activations(load(source)) + source.stat().st_size
        fits_sram = needed_bytes <= self.chip.sram_kb * 1024
        converter.compile_file(source, destination, self.chip, fetches_weights=not fits_sram)
        return NO_ESTIMATE, {}

    def estimate_note(self) -> str:
        return "There is no estimate of cycles for Neutron."

    def uncompiled_warnings(self, *, in_check: bool) -> list[str]:
        if in_check:
            return ["Placement follows published rules, and was not confirmed by NXP's converter."]
        return [
            "NXP's converter is not installed, so the bundle is not compiled, and its placement follows published "
            "rules. Install eiq_neutron_sdk from NXP, and finish with `inlay compile`."
        ]
