"""Build one int8 TFLite file for each component. The vendor's compiler has the last word on each operator's place."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.handover import Handover
from inlay.backends.litert_trial import require_runnable
from inlay.backends.loader import Loader
from inlay.backends.micro import firmware
from inlay.backends.micro.compiled_file import compilers_placement, excesses, uncompiled_estimate
from inlay.backends.micro.int8_file import Int8Policy, requantized, write_int8_file
from inlay.backends.micro.loader import Int8Layout, open_int8_file
from inlay.backends.micro.rules import GATES, MOST_AXES
from inlay.backends.toolchain import Compiled, Estimates, Probed, Shipped, Toolchain, Written
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Compilation, Manifest, StoredEstimate, StoredFallback, StoredPlacement, StoredStage
from inlay.errors import InlayError, InputError
from inlay.files import scratch_folder
from inlay.graph.operators import unsaturated_range
from inlay.graph.tensors import fed_as
from inlay.graph.values import name_of
from inlay.load.samples import Sample
from inlay.place.explain import Forecast
from inlay.place.plan import Plan
from inlay.program import Component, Program
from inlay.results import Ability, GraphEstimate, NetworkBuildResult, Place, Placement
from inlay.targets.rule import Rule, RuleSet
from inlay.targets.spec import Chip
from inlay.tflite.flatbuffer import has_litert, require_litert


class MicroToolchain(Toolchain):
    """The base of a microcontroller vendor's toolchain. The chip's spec must have `sram_kb` and `flash_kb`."""

    portable_form = "int8 TFLite"
    policy: Int8Policy
    npu_name: str
    npu_registration: Mapping[str, str]  # the compiler's custom operator, and the resolver's call that registers it
    is_quick = False  # The compiler takes about a second, so `check` asks it wherever it is installed.

    def __init__(self, chip: Chip, rules: Sequence[Rule], compiler: str, channel_multiple: int = 1) -> None:
        super().__init__(chip)
        self.rules = RuleSet(chip, GATES, rules, MOST_AXES, compiler, self.portable_form, channel_multiple)

    @abstractmethod
    def compiler_version(self) -> dict[str, str]:
        """The compiler's package and its version, or nothing if it is not installed."""

    @abstractmethod
    def require_installed(self) -> None:
        """Raise unless the compiler is installed, and knows the chip."""

    @abstractmethod
    def run_compiler(self, source: Path, destination: Path) -> tuple[GraphEstimate, dict[str, str]]:
        """The estimate, and the compiler's reason for each operator that stays on the CPU, by its output's name."""

    @abstractmethod
    def estimate_note(self) -> str: ...

    def uncompiled_warnings(self, *, in_check: bool) -> list[str]:
        """What to say of a placement that the compiler has not seen."""
        return []

    def require_tools(self, processor: str) -> None:
        require_litert()

    def require_compiler(self, manifest: Manifest, build_again: str) -> None:
        self.require_installed()

    def write(self, program: Program, plans: Sequence[Plan], draft: Draft) -> dict[str, Written]:
        written = {}
        for plan in plans:
            name = plan.component.name
            compiled = f"npu_{name}.tflite"
            stage = StoredStage(portable=f"{layout.PORTABLE}{name}.tflite", compiled=compiled, binary=compiled)
            held, placement = write_int8_file(plan, self.policy, draft.add(stage.portable, "portable"))
            if plan.component.encodings:
                require_runnable(plan.component.file_name, (draft.folder / stage.portable).read_bytes())
            stored = plan.component.stored([stage]).changed(
                placement=StoredPlacement.of(placement), vendor=held.model_dump()
            )
            written[name] = Written(stored, {"w8a8": len(held.origins)}, list(requantized(plan)))
        return written

    def compile(self, draft: Draft, manifest: Manifest, feeds: Mapping[str, Sequence[Sample]]) -> Compiled:
        """Compile each file, or with no compiler only check its sizes."""
        warnings = []
        tools = self.compiler_version()
        components = {}
        placements = []
        with progress.step("compile" if tools else "check the sizes"):
            for name, component in manifest.components.items():
                (stage,) = component.stages
                assert component.placement is not None
                placement, estimate = self.compile_file(
                    draft.folder / stage.portable,
                    draft.add(str(stage.compiled), "compiled") if tools else None,
                    Int8Layout.model_validate(component.vendor),
                    component.placement.to(Placement),
                )
                if excess := next(excesses(estimate, self.chip), None):
                    raise InputError(
                        f"{name} is too large for the chip: it {excess}.",
                        "use a smaller model or input; if your board has more, "
                        f"edit `inlay targets {self.chip.name} --toml`",
                    )
                components[name] = component.changed(
                    placement=StoredPlacement.of(placement), estimate=StoredEstimate.of(estimate)
                )
                placements.append(placement)
                warnings += self._cpu_warnings(len(placement.fallbacks), estimate)

        fallbacks = tuple(map(StoredFallback.of, dict.fromkeys(node for each in placements for node in each.fallbacks)))
        whole = StoredPlacement(npu_nodes=sum(each.npu_nodes for each in placements), cpu_nodes=len(fallbacks))
        manifest = manifest.changed(
            components=components,
            changes=manifest.changes.changed(fallbacks=fallbacks),
            compiled=Compilation(tools=tools, placement=whole, bytes_saved_by_sharing=None) if tools else None,
        )
        return Compiled(manifest, warnings + ([] if tools else self.uncompiled_warnings(in_check=False)))

    def compile_file(
        self, source: Path, destination: Path | None, held: Int8Layout, by_rules: Placement
    ) -> tuple[Placement, GraphEstimate]:
        """Compile to `destination`. With none, the rules' placement stands, and the estimate has only sizes."""
        if destination is None:
            return by_rules, uncompiled_estimate(source)
        estimate, reasons = self.run_compiler(source, destination)
        return compilers_placement(destination, held, by_rules.fallbacks, self.rules.compiler, reasons), estimate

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
            written = write_int8_file(plan, self.policy, source)
            placement, estimate = self.compile_file(
                source, source.with_stem("compiled") if compiles else None, *written
            )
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
            name: component.estimate.to(GraphEstimate) if component.estimate else GraphEstimate(None, None, None, None)
            for name, component in manifest.components.items()
        }
        warnings = self._cpu_warnings(len(manifest.changes.fallbacks), next(iter(estimates.values())))
        files = tuple(map(manifest.device_file, manifest.stages))
        return Estimates(estimates, files, f"{self.estimate_note()} Nothing was run.", tuple(warnings))

    def probe(
        self, bundle: Bundle, component: Component, wanted: Collection[str], sample: Sample, place: Place
    ) -> Probed:
        session = open_int8_file(bundle.folder, bundle.manifest.components[component.name], probed=True)
        limits = {name_of(value): unsaturated_range(value) for node in component.model.graph for value in node.outputs}
        return Probed(session.run(fed_as(session.input_shapes, sample)), limits)

    def ship(
        self, draft: Draft, manifest: Manifest, handover: Handover, source: Loader, *, for_device: bool
    ) -> Shipped:
        if not for_device:
            return Shipped("load the folder with inlay.Session, or the .tflite file with LiteRT")
        operators = firmware.write_c_files(draft, manifest, self.npu_registration)
        warnings = [
            f"TensorFlow Lite Micro has no kernel for {code}; the firmware must bring one."
            for code in operators
            if code in firmware.NOT_IN_MICRO
        ]
        if manifest.compiled is None:
            warnings.append(
                "The bundle is not compiled, so firmware would run all of it on the CPU; see `inlay compile`."
            )
        return Shipped("link the .c file; the .h file registers those operators", warnings, operators)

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
