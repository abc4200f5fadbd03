"""`inlay bench`: time a bundle in each power mode where it can run, and elsewhere give the compiler's estimate."""

from collections.abc import Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.results import MeasuredResult, On
from inlay.runtime.power import MODES, Setting, checked_mode, governor_of
from inlay.tasks.registry import task_of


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
        return tools.bench_prompts(loader, Path(prompts), lambda: toolchain_for(chip_of(bundle)).estimate(bundle))
    if on == "auto" and place != "device":
        if modes or runs:
            raise InputError(
                "with no device here, there is only an estimate.", "leave out --power and --runs, or add --on cpu"
            )
        return tools.bench_result(bundle, toolchain_for(chip_of(bundle)).estimate(bundle))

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
    return MeasuredResult(place, loader.describe(place), runs, tuple(timings), note + caveat)
