"""Run files on TensorFlow Lite Micro, in a child process."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from inlay.backends.tflite_runtimes.session import TFLM
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.graph.arrays import Array
from inlay.tflite.arena import ample_arena
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.objects import Flatbuffer, Tensor
from inlay.tool import run_module

Runs = Sequence[Sequence[Array]]  # for each run in turn, the file's inputs or its outputs, as it holds them
_RECORD = "[RecordingMicroAllocator]"


@dataclass(frozen=True)
class TflmJob:
    content: bytes
    arena_bytes: int
    feeds: Runs = ()  # With none, its tensors are only allocated, to measure the arena.

    @classmethod
    def of(cls, file: Flatbuffer, feeds: Runs) -> "TflmJob":
        return cls(to_bytes(file), ample_arena(file), feeds)


@dataclass(frozen=True)
class TflmResult:
    outputs: Runs | None  # None if it failed
    arena_bytes: int | None  # the least that will do, of a job with no feeds
    complaint: str

    @property
    def failed_operator(self) -> int | None:
        found = re.search(r"Node \S+ \(number (\d+)\) failed", self.complaint)
        return int(found[1]) if found else None


def run_on_tflm(jobs: Sequence[TflmJob]) -> list[TflmResult]:
    """A job that brings the child down fails, and those after it get a new child."""
    if not jobs:
        return []
    results = []
    with scratch_folder() as folder:
        for number, job in enumerate(jobs):
            (folder / f"{number}.tflite").write_bytes(job.content)
            np.savez(folder / f"{number}.npz", *map(np.stack, zip(*job.feeds, strict=True)))
        arguments = [each for number, job in enumerate(jobs) for each in (number, job.arena_bytes)]
        ending = ""
        try:
            run_module(TFLM, "inlay.backends.micro.tflm_worker", arguments, folder)
        except VendorError as error:
            if not (folder / "0.log").exists():
                raise
            ending = error.cause
        for number in range(len(jobs)):
            if (log := folder / f"{number}.log").exists():
                printed = log.read_text(encoding="utf-8", errors="replace")
                arena = int(size.read_bytes()) if (size := folder / f"{number}.arena").exists() else None
                complaint = " ".join(line for line in printed.splitlines() if not line.startswith(_RECORD))
                outputs = None
                if (saved := folder / f"{number}.out.npz").exists():
                    with np.load(saved) as arrays:
                        outputs = list(zip(*arrays.values(), strict=True))
                results.append(TflmResult(outputs, arena, complaint[:400] or ending))
    return [*results, *run_on_tflm(jobs[len(results) :])]


def steps_apart(ours: Runs, theirs: Runs, file: Flatbuffer) -> float:
    """The largest difference between two sets of the file's outputs, in steps of 8 bits. Such a step is 256 of an
    int16's, and a 256th of the span of a float's or a wider integer's values. An index that differs counts as one."""
    most = 0.0
    for index, tensor in enumerate(file.outputs if len(ours) else ()):
        mine, other = (np.stack([np.ravel(run[index]) for run in runs]).astype(np.float64) for runs in (ours, theirs))
        difference = float(np.nan_to_num(np.abs(mine - other), posinf=0).max(initial=0))
        if tensor.holds_indices:
            difference = min(difference, 1)
        most = max(most, difference / step_of(tensor, other))
    return most


def step_of(tensor: Tensor, values: Array) -> float:
    """One step of 8 bits, in the tensor's own numbers."""
    if tensor.holds_indices:
        return 1
    if tensor.dtype in ("float32", "int32"):
        finite = values[np.isfinite(values)]
        return max(float(finite.max(initial=0) - finite.min(initial=0)) / 256, 1e-9)
    return 256 if tensor.dtype == "int16" else 1
