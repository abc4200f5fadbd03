"""Build one int8 TFLite file for each component. The vendor's compiler has the last word on each operator's place."""

import contextlib
import itertools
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
from inlay.backends.micro.int8_file import NoKernelError, activation_encodings, refuse_without_kernel, write_int8_file
from inlay.backends.micro.linked_file import LinkedFile
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.micro.rules import GATES, MOST_AXES
from inlay.backends.micro.tflm_check import TflmCheck, run_checks
from inlay.backends.micro.tflm_runs import run_on_tflm
from inlay.backends.stored_runs import plausible_sample
from inlay.backends.tflite_runtimes.choice import runtime_for
from inlay.backends.tflite_runtimes.litert_session import LiteRtSession
from inlay.backends.tflite_runtimes.session import TFLM, WHERE_TFLM_INSTALLS, MissingKernelError, has_tflm
from inlay.backends.tflite_runtimes.trial import require_runnable
from inlay.backends.toolchain import Compiled, Estimates, Probed, Shipped, Toolchain, Written
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Compilation, Manifest, StoredEstimate, StoredFallback, StoredPlacement, StoredStage
from inlay.errors import InlayError, InputError
from inlay.files import scratch_folder
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import unsaturated_range
from inlay.graph.tensors import fed_as
from inlay.graph.values import name_of, origin
from inlay.load.samples.dataset import Sample
from inlay.place.explain import Forecast
from inlay.place.plan import Plan
from inlay.program import Component
from inlay.results import Ability, GraphEstimate, NetworkBuildResult, Place, Placement
from inlay.targets.rule import Rule, RuleSet
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.objects import Flatbuffer
from inlay.tflite.schema import has_litert, require_litert
from inlay.verdicts import worst


class MicroToolchain(Toolchain):
    """The base of a microcontroller vendor's toolchain. The chip's spec must have `sram_kb` and `flash_kb`."""

    portable_form = "int8 TFLite"
    policy: Int8Policy
    npu_name: str
    npu_registration: Mapping[str, str]  # the compiler's custom operator, and the resolver's call that registers it
    is_quick = False  # The compiler takes about a second, so `check` asks it wherever it is installed.

    def __init__(
        self, chip: Chip, rules: Sequence[Rule], untouched: Sequence[Rule], compiler: str, channel_multiple: int = 1
    ) -> None:
        super().__init__(chip)
        self.rules = RuleSet(chip, GATES, rules, MOST_AXES, compiler, self.portable_form, channel_multiple, untouched)
        self._left_on_the_cpu: dict[bytes, Collection[str]] = {}  # the compiler's answers, by file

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

    def require_tools(self, processor: str) -> None:
        require_litert()

    def require_compiler(self, manifest: Manifest, build_again: str) -> None:
        self.require_installed()

    def to_pass_through(self, component: Component) -> set[str]:
        """Those that could not be written again. A file that is kept gets no repairs, so there a repair is no help."""
        is_kept = self.policy.keeps(component, self.policy.layer_types)
        return {
            origin(node)
            for node in (component.model.graph if component.tflite else ())
            for each in self.rules.objections(node, "w8a8")
            if each.rule.effect == "unwritable" and (is_kept or not each.rule.repair)
        }

    def write(self, plans: Sequence[Plan], draft: Draft, data_files: layout.DataFiles) -> dict[str, Written]:
        written = {}
        for plan in plans:
            name = plan.component.name
            compiled = f"npu_{name}.tflite"
            stage = StoredStage(portable=f"{layout.PORTABLE}{name}.tflite", compiled=compiled, binary=compiled)
            path = draft.add(stage.portable, "portable")
            file = write_int8_file(plan, self.policy, path, self._ask_compiler if self.compiler_version() else None)
            # A file that is kept is tried as the reference, before anything else runs it.
            if not file.layout.is_kept and (plan.component.encodings or opaque_results(plan.graph)):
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

    def compile(self, draft: Draft, manifest: Manifest, feeds: Mapping[str, Sequence[Sample]]) -> Compiled:
        """Compile each file, if there is a compiler. Then run it on the firmware's runtime, and check its sizes."""
        tools = self.compiler_version()
        files: dict[str, LinkedFile] = {}
        checks = []
        with progress.step("compile" if tools else "check the sizes"):
            for name, component in manifest.components.items():
                (stage,) = component.stages
                assert component.placement is not None
                held = Int8Layout.model_validate(component.vendor)
                source = draft.folder / stage.portable
                destination = draft.add(str(stage.compiled), "compiled") if tools else None
                files[name] = self.compile_file(source, destination, held, component.placement.to(Placement))
                if has_tflm():
                    samples = feeds.get(str(stage.compiled)) or [plausible_sample(component)]
                    checks.append(
                        TflmCheck.prepare(name, *files[name].with_cpu_part(source, held), samples, held.channels_last)
                    )
        with progress.step(f"run {TFLM}"):
            judgements, arenas = run_checks(checks, [each.arena_job() for each in files.values() if checks])
        estimates = {name: file.estimate(arena) for (name, file), arena in itertools.zip_longest(files.items(), arenas)}
        compiled = self._recorded(manifest, files, estimates, tools)
        return replace(compiled, runtime_check=worst(judgements) if judgements else None)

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
        for name, file in files.items():
            estimate = estimates[name]
            if excess := next(excesses(estimate, self.chip), None):
                raise InputError(
                    f"{name} is too large for the chip: it {excess}.",
                    "use a smaller model or input; if your board has more, "
                    f"edit `inlay targets {self.chip.name} --toml`",
                )
            components[name] = manifest.components[name].changed(
                placement=StoredPlacement.of(file.placement), estimate=StoredEstimate.of(estimate)
            )
            warnings += self._cpu_warnings(len(file.placement.fallbacks), estimate)
        placements = [file.placement for file in files.values()]
        fallbacks = tuple(map(StoredFallback.of, dict.fromkeys(node for each in placements for node in each.fallbacks)))
        if fallbacks and not has_tflm():
            warnings.append(f"The operators on the CPU were not tried on {TFLM}: {WHERE_TFLM_INSTALLS}.")
        whole = StoredPlacement(npu_nodes=sum(each.npu_nodes for each in placements), cpu_nodes=len(fallbacks))
        manifest = manifest.changed(
            components=components,
            changes=manifest.changes.changed(fallbacks=fallbacks),
            compiled=Compilation(tools=tools, placement=whole, bytes_saved_by_sharing=None) if tools else None,
        )
        warnings += [] if tools else self.uncompiled_warnings(in_check=False)
        return Compiled(manifest, warnings)

    def compile_file(self, source: Path, destination: Path | None, held: Int8Layout, by_rules: Placement) -> LinkedFile:
        """Compile to `destination`. With none, the rules' placement stands."""
        if destination is None:
            return LinkedFile.uncompiled(source, by_rules)
        estimate, reasons = self.run_compiler(source, destination)
        file = load_compiled(destination)
        held.name_origins(file)
        build_again = f"build it from its source for {self.chip.name}, and if that fails too, end it before that node"
        refuse_without_kernel(file.all_operators(), source.stem, build_again)
        placement = compilers_placement(file, held, by_rules.fallbacks, self.rules.compiler, reasons)
        return LinkedFile(file, destination.read_bytes(), placement, estimate)

    def forecast(self, plan: Plan, *, ask_compiler: bool) -> Forecast:
        if ask_compiler:
            require_litert()
        if blocked := len(plan.fallbacks("unwritable")):
            return Forecast(
                False, warnings=[f"Int8 TFLite cannot hold {blocked:,} of the nodes, so `build` will refuse the model."]
            )
        if not has_litert():
            return Forecast(
                False, warnings=['Without the "micro" extra there is only the rules\' word, and no estimate.']
            )
        compiles = ask_compiler or (self.is_quick and bool(self.compiler_version()))
        if compiles:
            self.require_installed()
        plan.assume_ranges()
        with progress.step("ask the compiler" if compiles else "check the sizes"), scratch_folder() as scratch:
            source = scratch / "model.tflite"
            try:
                written = write_int8_file(plan, self.policy, source, self._ask_compiler if compiles else None)
                destination = source.with_stem("compiled") if compiles else None
                file = self.compile_file(source, destination, written.layout, written.placement)
            except NoKernelError as error:
                return Forecast(False, warnings=[f"`build` will refuse the model: {error.cause}"])
            # Without a compiler the arena is that of another file than the one that will be linked.
            estimate = file.estimate(*run_on_tflm([file.arena_job()] if compiles and has_tflm() else []))
        placement = file.placement
        warnings = [
            f"The model is too large, so `build` will refuse it: it {each}." for each in excesses(estimate, self.chip)
        ]
        warnings += (
            self._cpu_warnings(len(placement.fallbacks), estimate)
            if compiles
            else self.uncompiled_warnings(in_check=True)
        )
        return Forecast(compiles, placement, estimate, warnings)

    def estimate(self, bundle: Bundle) -> Estimates:
        """The estimates that were recorded when the files were compiled."""
        manifest = bundle.manifest
        estimates = {
            name: component.estimate.to(GraphEstimate) if component.estimate else NO_ESTIMATE
            for name, component in manifest.components.items()
        }
        warnings = self._cpu_warnings(len(manifest.changes.fallbacks), next(iter(estimates.values())))
        files = tuple(map(manifest.device_file, manifest.stages))
        return Estimates(estimates, files, f"{self.estimate_note()} Nothing was run.", tuple(warnings))

    def probe(
        self, bundle: Bundle, component: Component, wanted: Collection[str], sample: Sample, place: Place
    ) -> Probed:
        stored = bundle.manifest.components[component.name]
        held = Int8Layout.model_validate(stored.vendor)
        file = stored.stages[0].portable
        content = (bundle.folder / file).read_bytes()
        if held.is_kept or runtime_for(file, content) == TFLM:  # No layer was rounded, or LiteRT cannot show them.
            return Probed({}, {}, {})
        session = LiteRtSession(file, content, held.channels_last, stored.output_specs, probed=True)
        limits = {name_of(value): unsaturated_range(value) for node in component.model.graph for value in node.outputs}
        tensors = load_compiled(bundle.folder / file).tensors
        spans = {tensor.name: encoding.span for tensor, encoding in activation_encodings(tensors).items()}
        return Probed(session.run(fed_as(session.input_shapes, sample)), limits, spans)

    def ship(
        self, draft: Draft, manifest: Manifest, handover: Handover, source: Loader, *, for_device: bool
    ) -> Shipped:
        if not for_device:
            return Shipped("load the folder with inlay.Session, or the .tflite file with LiteRT")
        operators, warnings = firmware.write_kit(draft, manifest, self.npu_registration, handover, source)
        if manifest.compiled is None:
            warnings.append(
                "The bundle is not compiled, so firmware would run all of it on the CPU; see `inlay compile`."
            )
        return Shipped(
            "link the .c file; its _test.cc shows how to run it, and checks it on the board", warnings, operators
        )

    def abilities(self, build_tiny: Callable[[Chip], NetworkBuildResult]) -> Iterator[Ability]:
        try:
            compiled = build_tiny(self.chip).compiled
            missing = f"{self.rules.compiler} is not installed; the int8 file can still be written and run"
            detail = "tried with a tiny model" if compiled else missing
        except InlayError as error:
            compiled = False
            detail = f"{error.cause} Next: {error.next_step}"
        yield Ability(f"compile for {self.npu_name}", compiled, detail)

    def _cpu_warnings(self, fallbacks: int, estimate: GraphEstimate) -> list[str]:
        if not fallbacks or estimate.cycles is None:
            return []
        compiler = self.rules.compiler
        return [f"{compiler} counts the nodes on the CPU ({fallbacks:,}) as 0 cycles, so its estimate is too low."]
