"""Ask the compiler what a graph will cost on the chip."""

import csv
import functools
import re
from pathlib import Path

from inlay import progress
from inlay.backends.qnn.binaries import compilers_at_once
from inlay.backends.qnn.child import side_by_side
from inlay.backends.qnn.compile import compile_job, compiler_options, single_graph_job
from inlay.backends.qnn.spec import Hexagon, stand_in_for
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.progress import Advance
from inlay.results import GraphEstimate

_PROFILE = "profile.csv"
_BYTES_READ = re.compile(rb"read_total_bytes=(\d+)")


def estimate_bundle(bundle: Bundle, chip: Hexagon) -> Estimates:
    if bundle.manifest.backend != "npu":
        raise VendorError(
            "there is no estimate for a GPU bundle: only Qualcomm's NPU compiler has a cost model.",
            "time `inlay run --json` on the device",
        )
    bundle.check_files("portable")
    stand_in = stand_in_for(chip)
    files = tuple(stage.portable for stage in bundle.manifest.stages if stage.compiled)
    with progress.step("compile for an estimate", len(files)) as advance:
        tasks = [functools.partial(estimate_graph, bundle.folder / file, stand_in or chip, advance) for file in files]
        at_once = compilers_at_once([(bundle.folder / file, 1) for file in files])
        by_file = dict(zip(files, side_by_side(tasks, at_once), strict=True))
    nothing = GraphEstimate(stand_in.name if stand_in else None, 0, 0.0, 0)
    components = {
        name: sum((by_file[stage.portable] for stage in component.stages if stage.compiled), nothing)
        for name, component in bundle.manifest.components.items()
    }
    return Estimates(components, files, _note(chip, stand_in))


def estimate_graph(graph: Path, chip: Hexagon, advance: Advance) -> GraphEstimate:
    """Compile one graph for its cost. Cycles and time are None unless the compiler has a model of this very chip."""
    options = {**compiler_options("npu", chip), "profiling_level": "basic", "profiling_file_path": _PROFILE}
    with scratch_folder() as folder:
        log = folder / "verbose.log"
        compile_job(single_graph_job(graph, folder, options, verbose=True), chip, advance, log)
        with log.open("rb") as lines:
            bytes_read = [int(match[1]) for line in lines if (match := _BYTES_READ.search(line))]
        with (folder / _PROFILE).open(newline="", encoding="utf-8") as file:
            events = {row["Event Identifier"]: int(row["Time"]) for row in csv.DictReader(file)}
    if not bytes_read:
        raise VendorError(f"the compiler's log gives no memory traffic for {graph.name}.", "reinstall onnxruntime-qnn")
    microseconds = events.get("Simulated (Accelerator exec time us)")
    milliseconds = None if microseconds is None else microseconds / 1000
    return GraphEstimate(None, events.get("Simulated (Accelerator exec cycles)"), milliseconds, bytes_read[-1])


def _note(target: Hexagon, stand_in: Hexagon | None) -> str:
    if stand_in is None:
        return (
            f"No chip can stand in: the compiler has no cost model for Hexagon v{target.htp_arch}, so there is no "
            f"estimate of cycles or time. The bytes are its figures for {target.name}. Nothing was run."
        )
    chip = f"Hexagon v{target.htp_arch}, {target.vtcm_mb} MB of VTCM"
    who = target.name if stand_in.soc_model == target.soc_model else f"{stand_in.name}, standing in for {target.name}"
    return f"The compiler's estimate for {who} ({chip}). It leaves out the CPU stages. Nothing was run."
