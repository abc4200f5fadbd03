"""Run files on TensorFlow Lite Micro, in a child process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.backends.micro.tflm_worker import load_runs, save_runs
from inlay.backends.tflite_runtimes.session import TFLM
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.graph.arrays import Array
from inlay.tflite.arena import ample_arena
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.objects import Flatbuffer, Tensor
from inlay.tool import run_module

# For each run in turn, these are a file's inputs or its outputs, as it holds them.
Runs = Sequence[Sequence[Array]]
# The allocator starts each line of its report with this.
_ALLOCATOR_PREFIX = "[RecordingMicroAllocator]"


@dataclass(frozen=True)
class TflmJob:
    content: bytes
    arena_bytes: int
    # With no feeds, the file's tensors are only allocated, to measure the arena.
    feeds: Runs = ()

    @classmethod
    def of(cls, file: Flatbuffer, feeds: Runs) -> "TflmJob":
        return cls(to_bytes(file), ample_arena(file), feeds)


@dataclass(frozen=True)
class TflmResult:
    # A job that failed has None as its outputs.
    outputs: Runs | None
    # A job with no feeds has the size of the least arena that will do.
    arena_bytes: int | None
    complaint: str

    @property
    def failed_operator(self) -> int | None:
        found = re.search(r"Node \S+ \(number (\d+)\) failed", self.complaint)
        if found is None:
            return None
        return int(found[1])


def run_on_tflm(jobs: Sequence[TflmJob]) -> list[TflmResult]:
    """A job that brings the child down fails, and those after it get a new child."""
    results: list[TflmResult] = []
    while len(results) < len(jobs):
        results += _run_in_one_child(jobs[len(results) :])
    return results


def _run_in_one_child(jobs: Sequence[TflmJob]) -> list[TflmResult]:
    """The results of the jobs that the child began. Each of those has a log."""
    with scratch_folder() as folder:
        arguments = []
        for number, job in enumerate(jobs):
            (folder / f"{number}.tflite").write_bytes(job.content)
            save_runs(folder / f"{number}.npz", job.feeds)
            arguments += [number, job.arena_bytes]

        crash = ""
        try:
            run_module(TFLM, "inlay.backends.micro.tflm_worker", arguments, folder)
        except VendorError as error:
            if not (folder / "0.log").exists():
                raise
            crash = error.cause

        results = []
        for number in range(len(jobs)):
            if (folder / f"{number}.log").exists():
                results.append(_read_result(folder, number, crash))
        return results


def _read_result(folder: Path, number: int, crash: str) -> TflmResult:
    """`crash` says how the child ended, and is the complaint of a job that printed none."""
    printed = (folder / f"{number}.log").read_text(encoding="utf-8", errors="replace")
    complaint = " ".join(line for line in printed.splitlines() if not line.startswith(_ALLOCATOR_PREFIX))

    arena_bytes = None
    arena_file = folder / f"{number}.arena"
    if arena_file.exists():
        arena_bytes = int(arena_file.read_bytes())
    outputs = None
    outputs_file = folder / f"{number}.out.npz"
    if outputs_file.exists():
        outputs = load_runs(outputs_file)
    return TflmResult(outputs, arena_bytes, complaint[:400] or crash)


def steps_apart(ours: Runs, theirs: Runs, file: Flatbuffer) -> float:
    """The largest difference between two sets of the file's outputs, in steps of 8 bits.

    Such a step is 256 of an int16's, and a 256th of the span of a float's or a wider integer's values. An index that
    differs counts as one.
    """
    if len(ours) == 0:
        return 0.0
    most = 0.0
    for index, tensor in enumerate(file.outputs):
        our_values = _one_output(ours, index)
        their_values = _one_output(theirs, index)
        differences = np.nan_to_num(np.abs(our_values - their_values), posinf=0)
        difference = float(differences.max(initial=0))
        if tensor.holds_indices:
            difference = min(difference, 1)
        most = max(most, difference / step_of(tensor, their_values))
    return most


def _one_output(runs: Runs, index: int) -> Array:
    """The values of one output, with a row for each run."""
    rows = [np.ravel(run[index]) for run in runs]
    return np.stack(rows).astype(np.float64)


def step_of(tensor: Tensor, values: Array) -> float:
    """One step of 8 bits, in the tensor's own numbers."""
    if tensor.holds_indices:
        return 1
    if tensor.dtype in ("float32", "int32"):
        finite = values[np.isfinite(values)]
        return max(float(finite.max(initial=0) - finite.min(initial=0)) / 256, 1e-9)
    if tensor.dtype == "int16":
        return 256
    return 1
