"""Compile a language model's parts for the NPU: side by side where there is room, and only those not in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from inlay import resources
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import side_by_side
from inlay.backends.qnn.compile import Compiled, compile_job
from inlay.backends.qnn.jobs import Job
from inlay.bundle.layout import PORTABLE_DATA
from inlay.files import sha256
from inlay.pipeline import cache
from inlay.progress import Advance
from inlay.results import Placement
from inlay.targets import Hexagon

_STEP, _REPORT = "compiled", "report"


def compiler_memory(weights: int, graphs: int) -> int:
    """Fitted to measurements. Every graph of a binary stays in memory until the last is compiled."""
    return 300 * 2**20 + weights * (5 + 3 * graphs)


def weights_in(graph: Path) -> int:
    return sum(math.prod(tensor.dims) for tensor in onnx.load(graph, load_external_data=False).graph.initializer)


def compile_parts(jobs: Sequence[Job], chip: Hexagon, advance: Advance) -> tuple[list[Compiled], int]:
    """Also says how many the cache held."""
    folder = jobs[0].folder
    memory = max(compiler_memory(weights_in(folder / next(iter(job.graphs.values()))), len(job.graphs)) for job in jobs)
    weights = sha256(folder / PORTABLE_DATA)
    tasks = [functools.partial(_compile_or_restore, job, chip, weights, advance) for job in jobs]
    resources.release_memory()
    results = side_by_side(tasks, resources.jobs_at_once(memory))
    return [compiled for compiled, _ in results], sum(was_kept for _, was_kept in results)


def _compile_or_restore(job: Job, chip: Hexagon, weights: str, advance: Advance) -> tuple[Compiled, bool]:
    graphs = {wrapper: (graph, sha256(job.folder / graph)) for wrapper, graph in job.graphs.items()}
    files = job.binary, *job.graphs
    with cache.entry(
        weights, graphs, job.binary, job.provider_options, chip.htp_arch, provider.tool_versions()
    ) as kept:
        if kept.has(_STEP):
            arrays = kept.load(_STEP)
            for name in files:
                (job.folder / name).write_bytes(arrays[name].data)
            npu_nodes, cpu_nodes, saved = arrays[_REPORT].tolist()
            advance(len(job.graphs))
            return Compiled(Placement(npu_nodes, cpu_nodes), saved), True
        compiled = compile_job(job, chip, advance)
        report = [compiled.placement.npu_nodes, compiled.placement.cpu_nodes, compiled.bytes_saved_by_sharing]
        kept.save(
            _STEP, {_REPORT: np.array(report), **{name: np.fromfile(job.folder / name, np.uint8) for name in files}}
        )
        return compiled, False
