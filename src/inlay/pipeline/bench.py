"""`inlay bench`: time a bundle in each power mode where it can run, and elsewhere give the compiler's estimate."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from inlay import progress
from inlay.backends.loader import Loader
from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.pipeline.finish import device_memory
from inlay.pipeline.speed import on_chip
from inlay.results import (
    BenchResult,
    BundleSummary,
    LayersResult,
    MeasuredResult,
    On,
    OnChip,
    Place,
    SideBySide,
    Timing,
)
from inlay.runtime.power import MODES, Setting, checked_mode, governor_of
from inlay.tasklib.networks.reporting import network_bench, time_each_graph
from inlay.tasklib.registry import task_of
from inlay.tasklib.tools import BenchesPrompts, DescribesCosts, TimesItself

_TIMED_RUNS = 100
_ON_ACCURACY = "Accuracy is that of each bundle's last build or `inlay verify`; verify all on one data set to compare."


def bench(
    folder: PathLike,
    on: On = "auto",
    modes: Sequence[str] = (),
    runs: int | None = None,
    prompts: PathLike | None = None,
) -> BenchResult | MeasuredResult:
    bundle = Bundle.open(folder)
    tools = task_of(bundle).tools()
    loader = loader_for(bundle)
    place = loader.choose_place(on)
    modes = [checked_mode(mode) for mode in modes]

    if prompts is not None:
        if modes or runs or on not in ("auto", "cpu"):
            raise InputError("--prompts counts steps on the reference CPU.", "leave out --on, --power and --runs")
        if not isinstance(tools, BenchesPrompts):
            raise InputError(f"{bundle.folder} answers no prompts.", "leave out --prompts")
        # The task first runs the prompts, which shows a bad file long before the compiler would have finished.
        estimate = functools.cache(functools.partial(_estimate, bundle))
        details = tools.bench_prompts(loader, Path(prompts), estimate)
        return _bench_result(bundle, estimate(), on_chip(bundle, may_compile=True), details)

    if on != "auto" or place == "device":
        return _measure(loader, place, modes, runs)
    if modes or runs:
        raise InputError(
            "with no device here, there is only an estimate.", "leave out --power and --runs, or add --on cpu"
        )
    estimates = _estimate(bundle)
    speed = on_chip(bundle, may_compile=True)
    if isinstance(tools, DescribesCosts):
        return _bench_result(bundle, estimates, speed, tools.bench_details(bundle, estimates, speed))
    return _bench_result(bundle, estimates, speed, network_bench(estimates))


def _estimate(bundle: Bundle) -> Estimates:
    return toolchain_for(chip_of(bundle)).estimate(bundle)


def _bench_result(bundle: Bundle, estimates: Estimates, speed: OnChip | None, details: object) -> BenchResult:
    memory, may_not_load = device_memory(bundle)
    return BenchResult(
        ran_on="not run",
        target=bundle.manifest.target.name,
        files=estimates.files,
        note=estimates.note,
        memory=memory,
        on_chip=speed,
        warnings=(*estimates.warnings, *may_not_load),
        details=details,
    )


def _measure(loader: Loader, place: Place, modes: Sequence[str], runs: int | None) -> MeasuredResult:
    bundle = loader.bundle
    task = task_of(bundle)
    tools = task.tools()
    loaded = loader.load(place, task.runner.components(bundle, drafts=place == "device"))
    governor = governor_of(loaded.sessions, Setting("balanced"), "balanced")
    if not modes and place == "device" and governor.state.applied:
        modes = [mode for mode in reversed(MODES) if mode != "default"]
    modes = modes or ["balanced"]

    if isinstance(tools, TimesItself):
        runs = runs or tools.timed_runs
        time_one_mode = functools.partial(tools.time, bundle, loaded)
    else:
        runs = runs or _TIMED_RUNS
        time_one_mode = functools.partial(time_each_graph, loaded)
    timings: list[Timing] = []
    with progress.step("measure", len(modes)) as advance:
        for mode in modes:
            with governor.holding(mode, None):
                timed, note = time_one_mode(mode, runs)
            timings += timed
            advance(1)

    if place != "device":
        note += " These times say nothing about a device."
    if place == "cpu":
        return MeasuredResult(place, loader.describe(place), runs, tuple(timings), note)
    memory, may_not_load = device_memory(bundle)
    return MeasuredResult(place, loader.describe(place), runs, tuple(timings), note, memory, tuple(may_not_load))


def bench_layers(folder: PathLike) -> LayersResult:
    bundle = Bundle.open(folder)
    estimates, layers = toolchain_for(chip_of(bundle)).estimate_layers(bundle)
    order = list(estimates.components)
    return LayersResult(
        ran_on="not run",
        target=bundle.manifest.target.name,
        estimate=estimates.components[order[0]],
        graphs=estimates.components,
        layers=tuple(sorted(layers, key=lambda layer: (order.index(layer.graph), -layer.cycles))),
        note=estimates.note,
        warnings=estimates.warnings,
    )


def bench_side_by_side(folders: Sequence[PathLike]) -> SideBySide:
    """Each bundle's size, the accuracy that its verdict rests on, and its estimate."""
    # A folder that is no bundle is refused before any slow estimate.
    bundles = [Bundle.open(folder) for folder in folders]
    rows = []
    notes = []
    warnings = []
    for folder, bundle in zip(folders, bundles, strict=True):
        estimates = None
        if bundle.manifest.backend == "npu":
            estimates = _estimate(bundle)
            notes.append(estimates.note)
            for warning in estimates.warnings:
                warnings.append(f"{folder}: {warning}")
        rows.append(_summary(str(folder), bundle, estimates))
    notes.append(_ON_ACCURACY)
    return SideBySide("not run", tuple(rows), " ".join(dict.fromkeys(notes)), tuple(warnings))


def _summary(name: str, bundle: Bundle, estimates: Estimates | None) -> BundleSummary:
    cycles = None
    stand_in = None
    if estimates:
        first_graph = next(iter(estimates.components.values()))
        cycles = first_graph.cycles
        stand_in = first_graph.stand_in
        tools = task_of(bundle).tools()
        if isinstance(tools, DescribesCosts):
            cycles = tools.headline_cycles(bundle, estimates)
    manifest = bundle.manifest
    return BundleSummary(
        bundle=name,
        task=manifest.task.name,
        target=manifest.target.name,
        precision=manifest.precision,
        device_bytes=manifest.size(*manifest.device_roles),
        verdict=manifest.judgement.verdict,
        metric=manifest.judgement.metric,
        value=manifest.judgement.value,
        judged_on=_where_measured(manifest),
        cycles=cycles,
        stand_in=stand_in,
    )


def _where_measured(manifest: Manifest) -> Place | Literal["not run"]:
    """A build's figure is the reference CPU's, even where the emulator has confirmed it on a few samples."""
    judgement = manifest.judgement
    was_verified_there = any(record.ran_on == judgement.ran_on and not record.stale for record in manifest.verified)
    if judgement.ran_on == "emulator" and judgement.verdict == "good" and not was_verified_there:
        return "cpu"
    return judgement.measured_on or judgement.ran_on
