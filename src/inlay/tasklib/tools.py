"""The half of a task that the commands use: it reads a model into a program, and scores and reports its bundle."""

import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from inlay.backends.handover import Handover, TrialInputs
from inlay.backends.loader import Loaded, Loader
from inlay.backends.stored_runs import plausible_sample
from inlay.backends.toolchain import Estimates, Provider, Toolchain
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Origin, Verification, known_fields
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.logs import vendor_log
from inlay.program import Program
from inlay.results import (
    DeviceMemory,
    GraphEstimate,
    GraphSummary,
    Latency,
    NetworkBenchResult,
    NetworkBuildResult,
    NodeVerdict,
    Place,
    Placement,
    RepairCost,
    SampleRun,
    Sizes,
    StateUse,
    Timing,
)
from inlay.tasklib.modalities.options import ItemOptions


@dataclass(frozen=True)
class VerifyOptions:
    """The options of `inlay verify`. A task refuses the ones that are not for it."""

    text: PathLike | None
    tokens: int | None
    input: PathLike | None
    reference: PathLike | None
    max_kl: float | None
    min_sqnr: float | None
    state: StateUse | None = None


@dataclass(frozen=True)
class RunOptions:
    """The options of `inlay run --input`."""

    input: Path
    output: Path | None
    graph: str | None
    open_session: Callable[[], AbstractContextManager[Any]]  # which is slow, so the input is checked first
    language: str | None  # of recordings
    show_line: Callable[[str], None]  # for a result that comes bit by bit
    state: StateUse | None = None
    item: ItemOptions = dataclasses.field(default_factory=ItemOptions)


@dataclass(frozen=True)
class Sealed:
    """A bundle that `build` or `compile` has just written."""

    manifest: Manifest
    output: str
    seconds: dict[str, float]
    warnings: Sequence[str]
    sample: SampleRun | None
    reused_steps: int
    memory: DeviceMemory | None

    def common_fields(self) -> dict[str, Any]:
        """The fields that every task's result has."""
        manifest = self.manifest
        return {
            "output": self.output,
            "model": ", ".join(dict.fromkeys(each.source.name for each in manifest.components.values())),
            "revision": manifest.source.revision,
            "target": manifest.target.name,
            "backend": manifest.backend,
            "precision": manifest.precision,
            "compiled": manifest.compiled is not None,
            "bytes": Sizes(
                device=manifest.size(*manifest.device_roles),
                binaries=sum(manifest.files[name].bytes for name in manifest.binaries) if manifest.compiled else 0,
                portable=manifest.size("portable"),
                saved_by_sharing=manifest.compiled.bytes_saved_by_sharing if manifest.compiled else 0,
            ),
            "memory": self.memory,
            "seconds": self.seconds,
            "log": str(vendor_log()),
            "warnings": tuple(self.warnings),
            "verdict": manifest.judgement.verdict,
            "verdict_reason": manifest.judgement.reason,
        }


class TaskTools(ABC):
    """The methods that have a body suit any task whose components are plain graphs."""

    no_check: str | None = None  # why `inlay check` has nothing to explain, for a task that places its own graphs
    opened_by = "inlay.Session or ONNX Runtime"  # in an application
    timed_runs = 100

    @abstractmethod
    def find(self, recipe: Recipe) -> Sequence[Any] | None:
        """The recipe's models, found and not yet read, if they are for this task."""

    @abstractmethod
    def program(self, found: Sequence[Any], recipe: Recipe, toolchain: Toolchain) -> Program:
        """Check the options, and read what `find` found."""

    def add_samples(self, program: Program) -> None:  # noqa: B027
        """Give the components their calibration samples. A build calls this, and `inlay check` does not."""

    @abstractmethod
    def verify(self, loader: Loader, place: Place, options: VerifyOptions) -> tuple[Any, Verification]:
        """Score the bundle against its source. Returns a result, and the record of it.

        The result has at least `ran_on`, `verdict`, `verdict_reason`, `passed` and `warnings`.
        """

    @abstractmethod
    def run(self, loader: Loader, place: Place, options: RunOptions) -> object: ...

    def handover(self, bundle: Bundle, sample: Path | None) -> Handover:
        """What an export tells an application's developer. `sample` is the user's data for its self-test."""
        given = self.read_sample(bundle, sample.expanduser()) if sample else {}
        trials = functools.partial(self.trials, bundle, given)
        return Handover(self.opened_by, self.usage_notes(bundle), trials, bool(given), self.photo_preprocessing(bundle))

    def photo_preprocessing(self, bundle: Bundle) -> Preprocessing | None:
        return None

    def usage_notes(self, bundle: Bundle) -> list[str]:
        """Paragraphs on how to prepare the inputs and read the outputs."""
        return []

    def read_sample(self, bundle: Bundle, path: Path) -> dict[str, Sample]:
        """The first item of the user's data, for each component that can take it."""
        raise InputError(f"the self-test of {bundle.folder} has an input of its own.", "leave out --sample")

    def trials(self, bundle: Bundle, given: Mapping[str, Sample]) -> list[TrialInputs]:
        components = bundle.manifest.components.items()
        return [TrialInputs([name], given.get(name) or plausible_sample(each)) for name, each in components]

    def write_config(  # noqa: B027
        self, draft: Draft, manifest: Manifest, provider: Provider | None, earlier: Path | None, *, for_cpu: bool
    ) -> None:
        """Describe the bundle to other runtimes, keeping the user's settings from the `earlier` folder."""

    def build_result(self, sealed: Sealed) -> Any:
        manifest = sealed.manifest
        components = manifest.components.values()
        placements = [manifest.compiled.placement] if manifest.compiled else [each.placement for each in components]
        estimate = next(iter(components)).estimate
        return NetworkBuildResult(
            **sealed.common_fields(),
            operators=manifest.changes.operators,
            graphs=tuple(
                GraphSummary(
                    name,
                    {tensor.name: tensor.shape for tensor in component.inputs},
                    tuple("cpu" if stage.on_host else "npu" for stage in component.stages),
                )
                for name, component in manifest.components.items()
            ),
            calibration_samples=manifest.calibration.samples,
            placement=Placement(
                npu_nodes=sum(each.npu_nodes for each in placements if each),
                cpu_nodes=len(manifest.changes.fallbacks),
                partitions=max(component.partitions for component in components),
                fallbacks=tuple(each.to(NodeVerdict) for each in manifest.changes.fallbacks),
            ),
            rewrites=manifest.changes.rewrites,
            repair_costs={name: cost.to(RepairCost) for name, cost in manifest.changes.repair_costs.items()},
            sample=sealed.sample,
            estimate=estimate.to(GraphEstimate) if estimate else None,
        )

    def bench_result(self, bundle: Bundle, estimates: Estimates) -> Any:
        first = next(iter(estimates.components.values()))
        target = bundle.manifest.target.name
        return NetworkBenchResult(
            "not run", target, estimates.files, first, estimates.components, estimates.note, estimates.warnings
        )

    def cache_bytes(self, bundle: Bundle) -> int:
        """How much of the graphs' inputs is a cache of keys and values."""
        return 0

    def accuracy(self, result: Any) -> tuple[str | None, float | None]:
        """The one measure of a result of `verify`, and its value, which the manifest keeps with the verdict."""
        return None, None

    def headline_cycles(self, bundle: Bundle, estimates: Estimates) -> int | None:
        """The one figure by which bundles of this task are set side by side."""
        return next(iter(estimates.components.values())).cycles

    def bench_prompts(self, loader: Loader, prompts: Path, estimate: Callable[[], Estimates]) -> Any:
        """The estimate, and what follows from it for the answers to these prompts."""
        raise InputError(f"{loader.bundle.folder} is not of a language model.", "leave out --prompts")

    def time(self, bundle: Bundle, loaded: Loaded, mode: str, runs: int) -> tuple[list[Timing], str]:
        """Time the bundle in the power mode that is in force. Returns the timings, and a note on what was run."""
        timings = []
        for name, component in loaded.components.items():
            (sample,) = made_up_sample(component.inputs)
            clock = []
            for _ in range(runs + 1):  # The first warms up.
                component.run(sample)
                clock.append(time.perf_counter())
            timings.append(Timing(mode, name, percentiles(np.diff(clock))))
        return timings, "The inputs are made up."


def recipe_of(bundle: Bundle) -> Recipe:
    """The recipe that built the bundle, without the settings that a later release added."""
    return bundle.parse(Recipe, known_fields(Recipe, bundle.manifest.recipe))


def refuse_changed_source(stored: Origin, sha256: str | None) -> None:
    if stored.sha256 not in (None, sha256):
        raise InputError(
            f"the source, {stored.name}, has changed since the bundle was built from it.",
            "build the bundle again, or name the model to hold it to with --reference",
        )


def percentiles(seconds: ArrayLike) -> Latency:
    return Latency(*(round(1000 * float(each), 3) for each in np.percentile(np.asarray(seconds), (50, 90, 99))))


def record_of(result: Any, reference: Origin, *measures: str) -> Verification:
    """What the manifest keeps of a result of `verify`: where it ran, against what, and these of its fields."""
    fields = dataclasses.asdict(result)
    kept = {name: fields[name] for name in ("ran_on", "ran", "files", *measures)}
    return Verification(reference=reference, **kept)


def check_state_option(bundle: Bundle, state: StateUse | None) -> None:
    if state is not None and state not in get_args(StateUse):
        raise InputError(f"state cannot be {state!r}.", f"choose {' or '.join(get_args(StateUse))}")
    if state and not any(component.state for component in bundle.manifest.components.values()):
        raise InputError(f"{bundle.folder} keeps no state from sample to sample.", "leave out --state")
