"""Ask the compiler what a graph will cost on the chip."""

import csv
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path

import onnx

from inlay import progress
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import run_in_parallel
from inlay.backends.qnn.compile import compile_job, compiler_options, single_graph_job
from inlay.backends.qnn.compiler_room import compilers_at_once
from inlay.backends.qnn.narrow_paths import can_be_narrowed, short_name
from inlay.backends.qnn.spec import Hexagon, nearest_modelled, reference_chip
from inlay.backends.toolchain import Estimates
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.progress import Advance
from inlay.results import GraphEstimate

_PROFILE = "profile.csv"
Estimator = Callable[[Path, Hexagon, Advance], GraphEstimate]
_BYTES_READ = re.compile(rb"read_total_bytes=(\d+)")
# A graph within these limits takes a few microseconds, which is nothing beside the fixed cost of a run.
_FEW_NODES = 1000
_FEW_VALUES = 100_000


def estimate_bundle(bundle: Bundle, chip: Hexagon, estimate: Estimator | None = None) -> Estimates:
    if bundle.manifest.backend != "npu":
        raise VendorError(
            "there is no estimate for a GPU bundle: only Qualcomm's NPU compiler has a cost model.",
            "time `inlay run --json` on the device",
        )
    bundle.check_files("portable")
    stand_in = nearest_modelled(chip)
    files = tuple(stage.portable for stage in bundle.manifest.stages if stage.compiled)
    with progress.step("compile for an estimate", len(files)) as advance:
        tasks = []
        sizes = []
        for file in files:
            tasks.append(functools.partial(estimate or estimate_graph, bundle.folder / file, stand_in, advance))
            sizes.append((bundle.folder / file, 1))
        estimates = run_in_parallel(tasks, compilers_at_once(sizes))
    by_file = dict(zip(files, estimates, strict=True))

    components = {}
    for name, component in bundle.manifest.components.items():
        total = GraphEstimate(stand_in.name, 0, 0.0, 0)
        for stage in component.stages:
            if stage.compiled:
                total += by_file[stage.portable]
        components[name] = total
    return Estimates(components, files, _note(chip, stand_in))


def estimate_graph(graph: Path, chip: Hexagon, advance: Advance) -> GraphEstimate:
    """Compile one graph for its cost. Cycles and time are None unless the compiler has a model of this very chip."""
    with scratch_folder() as folder:
        return profile(graph, chip, advance, folder, "basic")


def profile(graph: Path, chip: Hexagon, advance: Advance, folder: Path, level: str) -> GraphEstimate:
    """The estimate. Whatever else the compiler writes at this level of profiling stays in `folder`."""
    if not can_be_narrowed(short_name(folder)):
        raise VendorError(
            f"Qualcomm's compiler cannot write its estimate in {folder}, because of that folder's name.",
            "set TMP to a folder whose path has only English letters",
        )
    options = {**compiler_options("npu", chip), "profiling_level": level, "profiling_file_path": _PROFILE}
    log = folder / "verbose.log"
    compile_job(single_graph_job(graph, folder, options, verbose=True), chip, advance, log)
    bytes_read = _bytes_read(log)
    events = _profile_events(folder / _PROFILE)
    if bytes_read is None:
        raise VendorError(f"the compiler's log gives no memory traffic for {graph.name}.", "reinstall onnxruntime-qnn")
    microseconds = events.get("Simulated (Accelerator exec time us)")
    milliseconds = None
    if microseconds is not None:
        milliseconds = microseconds / 1000
    return GraphEstimate(None, events.get("Simulated (Accelerator exec cycles)"), milliseconds, bytes_read)


def network_stages(manifest: Manifest) -> list[str]:
    """The portable files of the chip's stages, but for a decoder's, whose time follows from its sizes."""
    files = []
    for name in manifest.components_with_own_weights:
        files += [stage.portable for stage in manifest.components[name].stages if stage.compiled]
    return files


def reference_ms(graph: Path, advance: Advance) -> float:
    """The compiler's estimate for the reference chip, to which the measurements of all the others are fitted."""
    if _is_negligible(graph):
        advance(1)
        return 0.0
    return estimate_graph(graph, reference_chip(), advance).ms or 0.0


def _is_negligible(path: Path) -> bool:
    graph = onnx.load(path, load_external_data=False).graph
    values = sum(math.prod(tensor.dims) for tensor in graph.initializer)
    for edge in (*graph.input, *graph.output, *graph.value_info):
        values += math.prod(size.dim_value for size in edge.type.tensor_type.shape.dim)
    return len(graph.node) <= _FEW_NODES and values <= _FEW_VALUES


def _bytes_read(log: Path) -> int | None:
    """The last figure that the log gives for the graph's reads from memory."""
    bytes_read = None
    with log.open("rb") as lines:
        for line in lines:
            # On Windows, ONNX Runtime writes its lines in UTF-16, among others that are not.
            match = _BYTES_READ.search(line.replace(b"\0", b""))
            if match:
                bytes_read = int(match[1])
    return bytes_read


def _profile_events(path: Path) -> dict[str, int]:
    events = {}
    with path.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            if row["Time"].isdecimal():
                events[row["Event Identifier"]] = int(row["Time"])
    return events


def _note(target: Hexagon, stand_in: Hexagon) -> str:
    if not provider.has_cost_model():
        return "Qualcomm's compiler for Windows counts the bytes that are read, and no cycles. Nothing was run."
    if stand_in.htp_arch != target.htp_arch:
        return (
            f"The compiler has no cost model for {target.name} (Hexagon v{target.htp_arch}), so this is its estimate "
            f"for the nearest chip that has one, {stand_in.name} (v{stand_in.htp_arch}), with {target.vtcm_mb} MB of "
            "VTCM. It leaves out the CPU stages. Nothing was run."
        )
    chip = f"Hexagon v{target.htp_arch}, {target.vtcm_mb} MB of VTCM"
    if stand_in.soc_model == target.soc_model:
        who = target.name
    else:
        who = f"{stand_in.name}, standing in for {target.name}"
    return f"The compiler's estimate for {who} ({chip}). It leaves out the CPU stages. Nothing was run."
