"""Build one int8 TFLite file for each component. The vendor's compiler has the last word on each operator's place."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from inlay import progress
from inlay.backends.handover import Handover
from inlay.backends.loader import Loader
from inlay.backends.micro import firmware
from inlay.backends.micro.compiled_file import (
    NO_ESTIMATE,
    compilers_placement,
    excesses,
    left_on_the_cpu,
    load_compiled,
)
from inlay.backends.micro.evaluator import MicroEvaluator
from inlay.backends.micro.int8_file import NoKernelError, activation_encodings, refuse_without_kernel, write_int8_file
from inlay.backends.micro.linked_file import LinkedFile
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.micro.rules import GATES, MOST_AXES
from inlay.backends.micro.tflm_check import TflmCheck, run_checks
from inlay.backends.stored_runs import plausible_sample
from inlay.backends.tflite_runtimes.choice import runtime_for
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.backends.tflite_runtimes.session import TFLM, WHERE_TFLM_INSTALLS, MissingKernelError, has_tflm
from inlay.backends.tflite_runtimes.trial import require_runnable
from inlay.backends.toolchain import Compiled, Estimates, Probed, Shipped, Toolchain, Written
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Compilation, Manifest, StoredEstimate, StoredFallback, StoredPlacement, StoredStage
from inlay.bundle.pending import PendingBundle
from inlay.component import Component
from inlay.errors import InlayError, InputError, VendorError
from inlay.files import scratch_folder
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import unsaturated_range
from inlay.graph.tensors import fed_as
from inlay.graph.values import name_of, origin
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.place.explain import Forecast
from inlay.place.plan import Plan
from inlay.results import Ability, BuildResult, GraphEstimate, NodeVerdict, Place, Placement
from inlay.targets.rule import Rule, RuleSet
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.from_tflite import READ_ONLY
from inlay.tflite.objects import Flatbuffer
from inlay.tflite.schema import has_litert, require_litert
from inlay.verdicts import worst


class MicroToolchain(Toolchain):
    """The base of a microcontroller vendor's toolchain. The chip's spec must have `sram_kb` and `flash_kb`."""

    portable_form = "int8 TFLite"
    policy: Int8Policy
    npu_name: str
    # The compiler's custom operator has here the resolver's call that registers it.
    npu_registration: Mapping[str, str]
    # A quick compiler takes about a second, so `check` asks it wherever it is installed.
    is_quick = False

    def __init__(
        self, chip: Chip, rules: Sequence[Rule], untouched: Sequence[Rule], compiler: str, channel_multiple: int = 1
    ) -> None:
        super().__init__(chip)
        self.rules = RuleSet(chip, GATES, rules, MOST_AXES, compiler, self.portable_form, channel_multiple, untouched)
        # The compiler's answers are kept by the file's bytes, as a build asks about the same file several times.
        self._left_on_the_cpu: dict[bytes, Collection[str]] = {}

    @abstractmethod
    def compiler_version(self) -> dict[str, str]:
        """The compiler's package and its version, or nothing if it is not installed."""

    @abstractmethod
    def require_installed(self) -> None:
        """Raise unless the compiler is installed, and knows the chip."""

    @abstractmethod
    def run_compiler(self, source: Path, destination: Path) -> tuple[GraphEstimate, dict[str, str]]:
        """Its own estimate, and its reason for each operator that stays on the CPU, by its output's name."""

    @abstractmethod
    def estimate_note(self) -> str: ...

    def uncompiled_warnings(self, *, in_check: bool) -> list[str]:
        """What to say of a placement that the compiler has not seen."""
        return []

    def fast_memory_bytes(self, linked: Flatbuffer) -> int:
        """The memory that the NPU's driver must be given for this file, apart from the arena."""
        return 0

    def finish_export(self, pending: PendingBundle, kit: firmware.Kit) -> str:
        """Add whatever the chip needs beside the firmware kit, and return the user's next step."""
        return "link the .c file; its _test.cc shows how to run it, and checks it on the board"

    def require_tools(self, processor: str) -> None:
        require_litert()

    def require_compiler(self, manifest: Manifest, build_again: str) -> None:
        self.require_installed()

    def evaluator(self) -> MicroEvaluator:
        return MicroEvaluator(self.policy, self.run_compiler)

    def to_pass_through(self, component: Component) -> set[str]:
        """The operators of a TFLite file that could not be written again.

        A file that is kept gets no repairs, so there a repair is no help.
        """
        if component.tflite is None:
            return set()
        is_kept = self.policy.keeps(component, self.policy.layer_types)
        as_they_came = set(READ_ONLY)
        if is_kept:
            # The rules would judge the reshapes that stand for these, and the compiler gets the operators themselves.
            as_they_came |= {"BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND"}
        origins = {operator.origin for operator in component.tflite.operators if operator.code in as_they_came}
        for node in component.model.graph:
            for objection in self.rules.objections(node, "w8a8"):
                can_be_repaired = objection.rule.repair is not None and not is_kept
                if objection.rule.effect == "unwritable" and not can_be_repaired:
                    origins.add(origin(node))
        return origins

    def write(self, plans: Sequence[Plan], pending: PendingBundle, data_files: layout.DataFiles) -> dict[str, Written]:
        ask_compiler = None
        if self.compiler_version():
            ask_compiler = self._ask_compiler
        written = {}
        for plan in plans:
            name = plan.component.name
            compiled = f"npu_{name}.tflite"
            stage = StoredStage(portable=f"{layout.PORTABLE}{name}.tflite", compiled=compiled, binary=compiled)
            path = pending.add(stage.portable, "portable")
            file = write_int8_file(plan, self.policy, path, ask_compiler)
            # A file that is kept is tried as the reference, before anything else runs it.
            if not file.layout.is_kept and _has_scales_or_operators_of_the_user(plan):
                with contextlib.suppress(MissingKernelError):  # The verdict says so.
                    require_runnable(plan.component.file_name, path.read_bytes())
            stored = plan.component.stored([stage], file.input_encodings).changed(
                placement=StoredPlacement.of(file.placement), vendor=file.layout.model_dump(exclude_defaults=True)
            )
            written[name] = Written(stored, file.operators, file.warnings)
        return written

    def _ask_compiler(self, file: Flatbuffer) -> Collection[str]:
        content = to_bytes(file)
        if content not in self._left_on_the_cpu:
            with scratch_folder() as scratch:
                (scratch / "model.tflite").write_bytes(content)
                self.run_compiler(scratch / "model.tflite", scratch / "compiled.tflite")
                self._left_on_the_cpu[content] = left_on_the_cpu(load_compiled(scratch / "compiled.tflite"))
        return self._left_on_the_cpu[content]

    def compile(self, pending: PendingBundle, manifest: Manifest, feeds: Mapping[str, Sequence[Sample]]) -> Compiled:
        """Compile each file, if there is a compiler. Then run it on the firmware's runtime, and check its sizes."""
        tools = self.compiler_version()
        files: dict[str, LinkedFile] = {}
        checks = []
        step = "compile" if tools else "check the sizes"
        with progress.step(step):
            for name, component in manifest.components.items():
                (stage,) = component.stages
                assert component.placement is not None
                int8_layout = Int8Layout.model_validate(component.vendor)
                source = pending.folder / stage.portable
                destination = None
                if tools:
                    destination = pending.add(str(stage.compiled), "compiled")
                files[name] = self.compile_file(source, destination, int8_layout, component.placement.to(Placement))
                if self._asks_tflm:
                    samples = feeds.get(str(stage.compiled)) or [plausible_sample(component)]
                    checks.append(_tflm_check(name, files[name], source, int8_layout, samples))

        with progress.step(f"run {TFLM}"):
            arena_jobs = {}
            if has_tflm():
                arena_jobs = {name: file.arena_job() for name, file in files.items()}
            judgements, results = run_checks(checks, list(arena_jobs.values()))
        arenas = dict(zip(arena_jobs, results, strict=True))
        estimates = {name: file.estimate(arenas.get(name)) for name, file in files.items()}

        compiled = self._recorded(manifest, files, estimates, tools)
        if judgements:
            return replace(compiled, runtime_check=worst(judgements))
        return compiled

    def _recorded(
        self,
        manifest: Manifest,
        files: Mapping[str, LinkedFile],
        estimates: Mapping[str, GraphEstimate],
        tools: dict[str, str],
    ) -> Compiled:
        """The manifest with each file's placement and sizes. A file that does not fit the chip is refused."""
        warnings = []
        components = {}
        npu_nodes = 0
        cpu_verdicts: list[NodeVerdict] = []
        for name, file in files.items():
            estimate = estimates[name]
            self._refuse_too_large(name, estimate)
            components[name] = manifest.components[name].changed(
                placement=StoredPlacement.of(file.placement), estimate=StoredEstimate.of(estimate)
            )
            warnings += self._cpu_warnings(len(file.placement.fallbacks), estimate)
            npu_nodes += file.placement.npu_nodes
            cpu_verdicts += file.placement.fallbacks
        fallbacks = tuple(StoredFallback.of(verdict) for verdict in dict.fromkeys(cpu_verdicts))
        if fallbacks and not has_tflm() and not self.policy.runs_linux:
            warnings.append(f"The operators on the CPU were not tried on {TFLM}: {WHERE_TFLM_INSTALLS}.")

        compilation = None
        if tools:
            placement = StoredPlacement(npu_nodes=npu_nodes, cpu_nodes=len(fallbacks))
            compilation = Compilation(tools=tools, placement=placement, bytes_saved_by_sharing=None)
        else:
            warnings += self.uncompiled_warnings(in_check=False)
        changes = manifest.changes.changed(fallbacks=fallbacks)
        return Compiled(manifest.changed(components=components, changes=changes, compiled=compilation), warnings)

    def _refuse_too_large(self, name: str, estimate: GraphEstimate) -> None:
        if found := excesses(estimate, self.chip):
            raise InputError(
                f"{name} is too large for the chip: it {found[0]}.",
                f"use a smaller model or input; if your board has more, edit `inlay targets {self.chip.name} --toml`",
            )

    def compile_file(
        self, source: Path, destination: Path | None, int8_layout: Int8Layout, by_rules: Placement
    ) -> LinkedFile:
        """Compile to `destination`. With none, the rules' placement stands."""
        if destination is None:
            return LinkedFile.uncompiled(source, by_rules)
        estimate, reasons = self.run_compiler(source, destination)
        file = load_compiled(destination)
        int8_layout.name_origins(file)
        build_again = f"build it from its source for {self.chip.name}, and if that fails too, end it before that node"
        if not self.policy.runs_linux:
            refuse_without_kernel(file.all_operators(), source.stem, build_again)
        placement = compilers_placement(file, int8_layout, by_rules.fallbacks, self.rules.compiler, reasons)
        return LinkedFile(file, destination.read_bytes(), placement, estimate)

    def forecast(self, plan: Plan, *, ask_compiler: bool) -> Forecast:
        if ask_compiler:
            require_litert()
        if unwritable := len(plan.fallbacks("unwritable")):
            return Forecast(False, refusal=f"Int8 TFLite cannot hold {unwritable:,} of the nodes.")
        if not has_litert():
            warning = 'Without the "micro" extra there is only the rules\' word, and no estimate.'
            return Forecast(False, warnings=[warning])

        compiles = ask_compiler or (self.is_quick and bool(self.compiler_version()))
        if compiles:
            self.require_installed()
        plan.assume_ranges()
        step = "ask the compiler" if compiles else "check the sizes"
        with progress.step(step):
            try:
                file, estimate, warnings = self._build_in_scratch(plan, compiles=compiles)
            except NoKernelError as error:
                return Forecast(False, refusal=error.cause)

        refusal = None
        if found := excesses(estimate, self.chip):
            refusal = f"It is too large for the chip, as it {', and '.join(found)}."
        if compiles:
            warnings += self._cpu_warnings(len(file.placement.fallbacks), estimate)
        else:
            warnings += self.uncompiled_warnings(in_check=True)
        return Forecast(compiles, file.placement, estimate, warnings, refusal)

    def _build_in_scratch(self, plan: Plan, *, compiles: bool) -> tuple[LinkedFile, GraphEstimate, list[str]]:
        """Raises NoKernelError as a build would. The list has warnings."""
        with scratch_folder() as scratch:
            source = scratch / "model.tflite"
            ask_compiler = None
            destination = None
            if compiles:
                ask_compiler = self._ask_compiler
                destination = scratch / "compiled.tflite"
            written = write_int8_file(plan, self.policy, source, ask_compiler)
            file = self.compile_file(source, destination, written.layout, written.placement)
            checks = []
            warnings = []
            if file.placement.fallbacks and self._asks_tflm:
                samples = list(made_up_sample(plan.component.inputs))
                try:
                    check = _tflm_check(plan.component.name, file, source, written.layout, samples)
                    checks.append(replace(check, whole=None))
                except VendorError as error:
                    # Assumed ranges may be so far from the weights' that no runtime takes the scales.
                    warnings.append(f"The operators on the CPU could not be tried, as {error.cause}")
        # Without a compiler the arena would be that of another file than the one that will be linked.
        arena_jobs = [file.arena_job()] if compiles and has_tflm() else []
        _, allocated = run_checks(checks, arena_jobs)
        return file, file.estimate(*allocated), warnings

    @property
    def _asks_tflm(self) -> bool:
        """Whether TensorFlow Lite Micro runs the operators on the CPU, and is here to try them."""
        return has_tflm() and not self.policy.runs_linux

    def estimate(self, bundle: Bundle) -> Estimates:
        """The estimates that were recorded when the files were compiled."""
        manifest = bundle.manifest
        estimates = {}
        for name, component in manifest.components.items():
            if component.estimate:
                estimates[name] = component.estimate.to(GraphEstimate)
            else:
                estimates[name] = NO_ESTIMATE
        first_estimate = next(iter(estimates.values()))
        warnings = self._cpu_warnings(len(manifest.changes.fallbacks), first_estimate)
        files = tuple(manifest.device_file(stage) for stage in manifest.stages)
        return Estimates(estimates, files, f"{self.estimate_note()} Nothing was run.", tuple(warnings))

    def probe(
        self, bundle: Bundle, component: Component, wanted: Collection[str], sample: Sample, place: Place
    ) -> Probed:
        stored = bundle.manifest.components[component.name]
        int8_layout = Int8Layout.model_validate(stored.vendor)
        file = stored.stages[0].portable
        content = (bundle.folder / file).read_bytes()
        if (
            int8_layout.is_kept or runtime_for(file, content) == TFLM
        ):  # No layer was rounded, or LiteRT cannot show them.
            return Probed({}, {}, {})
        session = LiteRtSession(file, content, int8_layout.channels_last, stored.output_specs, probed=True)
        limits = {}
        for node in component.model.graph:
            for value in node.outputs:
                limits[name_of(value)] = unsaturated_range(value)
        encodings = activation_encodings(load_compiled(bundle.folder / file).tensors)
        spans = {name: encoding.span for name, encoding in encodings.items()}
        return Probed(session.run(fed_as(session.input_shapes, sample)), limits, spans)

    def ship(
        self, pending: PendingBundle, manifest: Manifest, handover: Handover, source: Loader, *, for_device: bool
    ) -> Shipped:
        if not for_device:
            return Shipped("load the folder with inlay.Session, or the .tflite file with LiteRT")
        kit = firmware.write_kit(pending, manifest, handover, source, self.npu_registration, self.fast_memory_bytes)
        warnings = list(kit.warnings)
        if manifest.compiled is None:
            warnings.append(
                "The bundle is not compiled, so firmware would run all of it on the CPU; see `inlay compile`."
            )
        next_step = self.finish_export(pending, kit)
        return Shipped(next_step, warnings, kit.operators)

    def abilities(self, build_tiny: Callable[[Chip], BuildResult]) -> Iterator[Ability]:
        try:
            compiled = build_tiny(self.chip).compiled
            if compiled:
                detail = "tried with a tiny model"
            else:
                detail = f"{self.rules.compiler} is not installed; the int8 file can still be written and run"
        except InlayError as error:
            compiled = False
            detail = f"{error.cause} Next: {error.next_step}"
        yield Ability(f"compile for {self.npu_name}", compiled, detail)

    def _cpu_warnings(self, fallbacks: int, estimate: GraphEstimate) -> list[str]:
        if not fallbacks or estimate.cycles is None:
            return []
        compiler = self.rules.compiler
        return [f"{compiler} counts the nodes on the CPU ({fallbacks:,}) as 0 cycles, so its estimate is too low."]


def _tflm_check(
    name: str, file: LinkedFile, source: Path, int8_layout: Int8Layout, samples: Sequence[Sample]
) -> TflmCheck:
    int8_file, on_cpu = file.with_cpu_part(source, int8_layout)
    return TflmCheck.prepare(name, int8_file, on_cpu, samples, int8_layout.channels_last)


def _has_scales_or_operators_of_the_user(plan: Plan) -> bool:
    return plan.component.came_quantized or bool(opaque_results(plan.graph))
