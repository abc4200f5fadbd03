"""Build for an Ethos-U."""

from collections import Counter
from pathlib import Path

from inlay import resources
from inlay.backends.ethos_u import compile as vela
from inlay.backends.ethos_u import linux_export, rules
from inlay.backends.ethos_u.spec import EthosU
from inlay.backends.micro.firmware import Kit
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.micro.toolchain import MicroToolchain
from inlay.backends.micro.untouched_rules import untouched_rules
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.bundle.pending import PendingBundle
from inlay.results import GraphEstimate, LayerCost
from inlay.targets.rule import rules_in
from inlay.tflite.objects import Flatbuffer


class VelaToolchain(MicroToolchain):
    chip: EthosU
    npu_name = "Ethos-U"
    is_quick = True

    def __init__(self, chip: EthosU) -> None:
        super().__init__(chip, rules_in(rules), untouched_rules(rules.takes_untouched), "Vela")
        types = frozenset({"int8", "int16", "uint8"})
        self.policy = Int8Policy(chip, with_16_bits=rules.WITH_16_BITS, layer_types=types, runs_linux=chip.runs_linux)
        self.npu_registration = {"ethos-u": "AddEthosU()"}

    def compiler_version(self) -> dict[str, str]:
        version = resources.installed_version(vela.PACKAGE)
        if not version:
            return {}
        return {vela.PACKAGE: version}

    def require_installed(self) -> None:
        vela.require(self.chip)

    def require_tools(self, processor: str) -> None:
        super().require_tools(processor)
        self.require_installed()

    def run_compiler(self, source: Path, destination: Path) -> tuple[GraphEstimate, dict[str, str]]:
        return vela.compile_file(source, destination, self.chip)

    def fast_memory_bytes(self, linked: Flatbuffer) -> int:
        return vela.fast_memory_bytes(linked)

    def finish_export(self, pending: PendingBundle, kit: Kit) -> str:
        if self.chip.runs_linux:
            linux_export.write(pending, kit, self.chip)
            return "follow README.md, which loads the .tflite file on Linux through NXP's delegate"
        next_step = super().finish_export(pending, kit)
        fast_memory = max(model.fast_memory_bytes for model in kit.models)
        if fast_memory:
            return f"give ethosu_init() {fast_memory:,} bytes of fast memory, and {next_step}"
        return next_step

    def estimate_layers(self, bundle: Bundle) -> tuple[Estimates, list[LayerCost]]:
        self.require_installed()
        bundle.check_files("portable")
        costs = []
        for graph, component in bundle.manifest.components.items():
            origins = Int8Layout.model_validate(component.vendor).origins
            source = bundle.folder / component.stages[0].portable
            cycles_by_node: Counter[tuple[str, str]] = Counter()
            for tensor, cycles in vela.cycles_by_tensor(source, self.chip, origins).items():
                node, operator = origins.get(tensor, (tensor, "-"))
                cycles_by_node[node, operator] += cycles
            for (node, operator), cycles in cycles_by_node.items():
                costs.append(LayerCost(node, operator, cycles, graph))
        return self.estimate(bundle), costs

    def estimate_note(self) -> str:
        return f"Vela's estimate for {self.chip.name} ({self.chip.system_config}, {self.chip.memory_mode})."
