"""Ask the compiler what a graph will cost on the chip."""

from __future__ import annotations

import csv
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from inlay.backends.qnn.compile import compile_job, compiler_options, single_graph_job
from inlay.errors import VendorError, explain_os_errors
from inlay.progress import Advance
from inlay.targets import Hexagon

_PROFILE = "profile.csv"
_BYTES_READ = re.compile(rb"read_total_bytes=(\d+)")


@dataclass(frozen=True)
class Cost:
    cycles: int | None
    microseconds: int | None
    bytes_read: int


def estimate_cost(graph: Path, chip: Hexagon, advance: Advance) -> Cost:
    """Cycles and time are None unless the compiler has a cost model for this very chip."""
    options = {**compiler_options("npu", chip), "profiling_level": "basic", "profiling_file_path": _PROFILE}
    with explain_os_errors(tempfile.gettempdir()), tempfile.TemporaryDirectory(prefix="inlay-") as scratch:
        folder = Path(scratch)
        log = folder / "verbose.log"
        compile_job(single_graph_job(graph, folder, options, verbose=True), chip, advance, log)
        with log.open("rb") as lines:
            bytes_read = [int(match[1]) for line in lines if (match := _BYTES_READ.search(line))]
        with (folder / _PROFILE).open(newline="", encoding="utf-8") as file:
            events = {row["Event Identifier"]: int(row["Time"]) for row in csv.DictReader(file)}
    if not bytes_read:
        raise VendorError(f"the compiler's log gives no memory traffic for {graph.name}.", "reinstall onnxruntime-qnn")
    return Cost(
        events.get("Simulated (Accelerator exec cycles)"),
        events.get("Simulated (Accelerator exec time us)"),
        bytes_read[-1],
    )
