"""Build for a Snapdragon."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay.backends.cpu.onnx_session import GraphSession
from inlay.backends.handover import Handover
from inlay.backends.loader import Loader
from inlay.backends.onnx_toolchain import OnnxToolchain
from inlay.backends.qnn import diagnose, doctor, machine, provider, rules
from inlay.backends.qnn.application.models import write_models
from inlay.backends.qnn.application.programs import write_program
from inlay.backends.qnn.application.readme import README, write_readme
from inlay.backends.qnn.application.self_test import write_self_test
from inlay.backends.qnn.application.task_models import TASK, beside_the_provider, write_task_models
from inlay.backends.qnn.binaries import compile_binaries
from inlay.backends.qnn.decoder_policy import decoder_policy
from inlay.backends.qnn.estimate import estimate_bundle, network_stages
from inlay.backends.qnn.evaluator import HtpEvaluator
from inlay.backends.qnn.execute import open_on_emulator
from inlay.backends.qnn.jobs import BINARY_SUFFIX
from inlay.backends.qnn.memory import load_warnings, memory_needed, memory_of_binaries, reused_io_options
from inlay.backends.qnn.policy import HtpPolicy
from inlay.backends.qnn.reference import open_as_on_the_htp
from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.sharing import with_binaries_assigned
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.speed_fit import stored_fit
from inlay.backends.qnn.speeds import HtpSpeeds
from inlay.backends.qnn.timeline import estimate_layers
from inlay.backends.qnn.trial import outputs_of, trial_on
from inlay.backends.speeds import Speeds
from inlay.backends.toolchain import Capability, Compiled, Estimates, Provider, Shipped
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.errors import InputError, VendorError, explain_os_errors
from inlay.files import scratch_folder
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.decoder.policy import DecoderPolicy
from inlay.quantize.qdq import Scheme
from inlay.results import Ability, BuildResult, DeviceMemory, LayerCost, Place
from inlay.targets.rule import RuleSet
from inlay.targets.spec import Chip


class QnnToolchain(OnnxToolchain):
    chip: Hexagon
    portable_form = "ONNX for QNN"
    binary_suffix = BINARY_SUFFIX
    compiled_on_device = ("gpu",)

    def __init__(self, chip: Hexagon) -> None:
        super().__init__(chip)
        self.rules = RuleSet(chip, rules.GATES, rules.RULES, rules.MOST_AXES, "Qualcomm's compiler")
        self.policy = HtpPolicy(chip)

    def supports(self, capability: Capability) -> bool:
        return capability in ("decoders", "encoder-decoders")

    def decoder_policy(self, recipe: Recipe, is_quantized: bool) -> DecoderPolicy:
        return decoder_policy(self.chip, recipe, is_quantized)

    def evaluator(self) -> HtpEvaluator:
        return HtpEvaluator(self.chip)

    def scheme(self, plan: Plan) -> Scheme:
        return HtpScheme.of(self.chip, plan)

    def require_tools(self, processor: str) -> None:
        if processor != "npu":
            return
        provider.plugin()
        if provider.is_arm():
            provider.require_device("NPU")
            here = machine.this_chip(self.chip)
            if here and here.soc_model != self.chip.soc_model:
                raise VendorError(
                    f"this machine is a {here.name}, and on a Snapdragon the QNN provider compiles only for that chip.",
                    f"build for {self.chip.name} on x86-64 Linux or Windows, or use --target {here.name}",
                )

    def require_compiler(self, manifest: Manifest, build_again: str) -> None:
        provider.plugin()
        self.require_tools(manifest.backend)
        if manifest.backend == "gpu" and not provider.has_hardware("gpu"):
            raise VendorError(
                "Qualcomm's GPU compiler needs an Adreno GPU, and this machine has none. The bundle is unchanged.",
                "copy the bundle to the device, and run `inlay compile` there",
            )
        if not self.chip.fp16 and "fp16" in manifest.changes.operators:
            raise InputError(
                f"the bundle has fp16 operators, and the NPU of {self.chip.name} has no fp16.", build_again
            )

    def unfit_for(self, manifest: Manifest, earlier: Chip) -> str | None:
        assert isinstance(earlier, Hexagon)
        # A network's products are planned again by the rules. Graphs on shared weights keep the form that they have.
        shares_weights = any(model.shares_weights for model in manifest.models.values())
        has_fixed_products = manifest.backend == "npu" and shares_weights
        if has_fixed_products and self.chip.has_coarse_products and not earlier.has_coarse_products:
            return f"The bundle was quantized for {earlier.name}, and the products of {self.chip.name} are coarser."
        return None

    def compile(self, pending: PendingBundle, manifest: Manifest, feeds: Mapping[str, Sequence[Sample]]) -> Compiled:
        manifest = with_binaries_assigned(manifest, pending.folder, self.chip)
        with scratch_folder() as scratch:
            trials = {}
            if provider.has_emulator():
                for number, (file, samples) in enumerate(feeds.items()):
                    trials[file] = trial_on(file, samples, scratch / str(number))
            # A failed write is the bundle's. Without this it would be reported as the temporary folder's.
            with explain_os_errors(pending.output):
                compilation, reused = compile_binaries(pending, manifest, self.chip, trials)
            emulated = {file: outputs_of(trial) for file, trial in trials.items()}
        warnings = []
        if manifest.backend == "npu" and len(compilation.reference_ms) < len(network_stages(manifest)):
            warnings.append("The compiler gave no estimate, so the speed is not shown; `inlay bench` says why.")
        return Compiled(manifest.changed(compiled=compilation), warnings, reused, emulated)

    def miscomputed(self, plan: Plan, sample: Sample) -> ir.Node | None:
        return diagnose.miscomputed_node(plan, functools.partial(self.quantized, plan), self.chip, sample)

    def refusals(self, plan: Plan) -> dict[ir.Node, str]:
        return diagnose.refused_nodes(plan, functools.partial(self.quantized, plan), self.chip)

    def estimate(self, bundle: Bundle) -> Estimates:
        return estimate_bundle(bundle, self.chip)

    def speeds(self, manifest: Manifest) -> Speeds | None:
        if manifest.backend != "npu" or stored_fit().of_chip(self.chip) is None:
            return None
        return HtpSpeeds(self.chip)

    def device_memory(self, bundle: Bundle, cache_bytes: int) -> tuple[DeviceMemory | None, list[str]]:
        binaries = memory_of_binaries(bundle)
        if not binaries:
            return None, []
        warnings = list(load_warnings(bundle.manifest, binaries, self.chip))
        return memory_needed(binaries, cache_bytes, self.chip), warnings

    def estimate_layers(self, bundle: Bundle) -> tuple[Estimates, list[LayerCost]]:
        return estimate_layers(bundle, self.chip)

    def open_graph(self, path: Path, place: Place) -> GraphSession:
        if place == "emulator":
            return open_on_emulator([path], self.chip)[0]
        return open_as_on_the_htp(path)

    def provider(self, manifest: Manifest) -> Provider:
        options = provider.provider_options(manifest.backend, self.chip)
        if any(model.shares_weights for model in manifest.models.values()):
            options |= reused_io_options(manifest, self.chip)
        defaults = {}
        if manifest.backend == "npu":
            defaults = provider.DEFAULT_POWER
        return Provider("qnn", options, provider.NO_CPU_FALLBACK, provider.OPTION_NAMES, defaults)

    def ship(
        self, pending: PendingBundle, manifest: Manifest, handover: Handover, source: Loader, *, for_device: bool
    ) -> Shipped:
        shipped = super().ship(pending, manifest, handover, source, for_device=for_device)
        models = write_models(pending, manifest)
        options = {}
        if for_device:
            asked = self.provider(manifest)
            options = {**asked.default_options, **asked.options}
            handover = replace(handover, task=beside_the_provider(handover.task, manifest))
        tasks = write_task_models(pending, manifest, models, handover.task)
        program = write_program(pending, manifest, models, options, handover)
        if not for_device:
            if handover.has_chat_template and program:
                return Shipped(f"{shipped.next_step}, as {program.file} does")
            if program:
                return Shipped(f"run `python {program.file} {program.arguments}` in it")
            if tasks:
                return Shipped(f"open {TASK} with ONNX Runtime")
            if models:
                return Shipped(f"open {' or '.join(models.values())} with ONNX Runtime")
            return shipped
        self_test = write_self_test(pending, manifest, models, tasks, options, handover, source)
        write_readme(pending, manifest, models, tasks, program, options, handover, self_test, self.chip)
        return Shipped(
            f"read {README}: it has the packages, the lines that load the folder, and the self-test",
            [*shipped.warnings, *self_test.warnings],
        )

    def abilities(self, build_tiny: Callable[[Chip], BuildResult]) -> Iterator[Ability]:
        return doctor.abilities(self.chip)
