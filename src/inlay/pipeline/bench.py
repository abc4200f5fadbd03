"""`inlay bench`: time a bundle in each power mode where it can run, and elsewhere give the compiler's estimate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from inlay import progress
from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.results import BundleSummary, LayersResult, MeasuredResult, On, Place, SideBySide
from inlay.runtime.power import MODES, Setting, checked_mode, governor_of
from inlay.tasklib.registry import task_of


def bench(
    folder: PathLike,
    on: On = "auto",
    modes: Sequence[str] = (),
    runs: int | None = None,
    prompts: PathLike | None = None,
) -> object:
    bundle = Bundle.open(folder)
    task = task_of(bundle)
    tools = task.tools()
    loader = loader_for(bundle)
    place = loader.choose_place(on)
    modes = list(map(checked_mode, modes))
    if prompts is not None:
        if modes or runs or on not in ("auto", "cpu"):
            raise InputError("--prompts counts steps on the reference CPU.", "leave out --on, --power and --runs")
        toolchain = toolchain_for(chip_of(bundle))
        return _with_memory(tools.bench_prompts(loader, Path(prompts), lambda: toolchain.estimate(bundle)), bundle)
    if on == "auto" and place != "device":
        if modes or runs:
            raise InputError(
                "with no device here, there is only an estimate.", "leave out --power and --runs, or add --on cpu"
            )
        return _with_memory(tools.bench_result(bundle, toolchain_for(chip_of(bundle)).estimate(bundle)), bundle)

    loaded = loader.load(place, task.components_to_run(bundle, drafts=place == "device"))
    governor = governor_of(loaded.sessions, Setting("balanced"), "balanced")
    has_modes = place == "device" and governor.state.applied
    modes = modes or ([mode for mode in reversed(MODES) if mode != "default"] if has_modes else ["balanced"])
    runs = runs or tools.timed_runs
    timings = []
    with progress.step("measure", len(modes)) as advance:
        for mode in modes:
            with governor.holding(mode, None):
                timed, note = tools.time(bundle, loaded, mode, runs)
            timings += timed
            advance(1)
    caveat = "" if place == "device" else " These times say nothing about a device."
    result = MeasuredResult(place, loader.describe(place), runs, tuple(timings), note + caveat)
    return result if place == "cpu" else _with_memory(result, bundle)


def _with_memory(result: Any, bundle: Bundle) -> object:
    cache_bytes = task_of(bundle).tools().cache_bytes(bundle)
    memory, warnings = toolchain_for(chip_of(bundle)).device_memory(bundle, cache_bytes)
    return replace(result, memory=memory, warnings=(*result.warnings, *warnings))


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


def _where_measured(manifest: Manifest) -> Place | Literal["not run"]:
    """A build's figure is the reference CPU's, even where the emulator has confirmed it on a few samples."""
    judgement = manifest.judgement
    was_verified_there = any(record.ran_on == judgement.ran_on and not record.stale for record in manifest.verified)
    if judgement.ran_on == "emulator" and judgement.verdict == "good" and not was_verified_there:
        return "cpu"
    return judgement.measured_on or judgement.ran_on


def bench_side_by_side(folders: Sequence[PathLike]) -> SideBySide:
    """Each bundle's size, the accuracy that its verdict rests on, and its estimate."""
    rows = []
    notes = []
    warnings: list[str] = []
    for folder, bundle in [(folder, Bundle.open(folder)) for folder in folders]:
        manifest = bundle.manifest
        cycles = stand_in = None
        if manifest.backend == "npu":
            estimates = toolchain_for(chip_of(bundle)).estimate(bundle)
            cycles = task_of(bundle).tools().headline_cycles(bundle, estimates)
            stand_in = next(iter(estimates.components.values())).stand_in
            notes.append(estimates.note)
            warnings += [f"{folder}: {warning}" for warning in estimates.warnings]
        rows.append(
            BundleSummary(
                bundle=str(folder),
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
        )
    notes.append(
        "Accuracy is that of each bundle's last build or `inlay verify`; verify all on one data set to compare."
    )
    return SideBySide("not run", tuple(rows), " ".join(dict.fromkeys(notes)), tuple(warnings))
