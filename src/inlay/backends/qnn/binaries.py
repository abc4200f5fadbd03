"""Compile a bundle's context binaries: side by side where there is room, and only those not in the build cache."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
from pydantic import TypeAdapter

from inlay import cache, progress, resources
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import side_by_side
from inlay.backends.qnn.compile import CompiledBinary, compile_job, compiler_options
from inlay.backends.qnn.jobs import CompileJob, Trial
from inlay.backends.qnn.memory import memory_of
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.draft import Draft
from inlay.bundle.manifest import Compilation, Manifest, StoredModel, StoredPlacement, StoredStage
from inlay.progress import Advance

_STEP = "compiled"
_REPORT = "report"
_AS_JSON = TypeAdapter(CompiledBinary)


def compiler_memory(weights: int, graphs: int) -> int:
    """The compiler's peak bytes, fitted to measurements. Every graph of a binary stays until the last is compiled."""
    return 300 * 2**20 + weights * (5 + 3 * graphs)


def weights_that_compile_in(memory: int, graphs: int) -> int:
    fixed = compiler_memory(0, graphs)
    return (memory - fixed) // (compiler_memory(1, graphs) - fixed)


def compilers_at_once(jobs: Sequence[tuple[Path, int]]) -> int:
    """How many compilers this machine has room for. Each job is one of its graphs, and the number that it has."""
    if len(jobs) < 2:
        return 1
    return resources.jobs_at_once(max(compiler_memory(_weights_in(graph), count) for graph, count in jobs))


def compile_binaries(
    draft: Draft, manifest: Manifest, chip: Hexagon, trials: Mapping[str, Trial]
) -> tuple[Compilation, int]:
    """Compile every binary, and count those that the build cache held. `trials` are for the emulator, by file."""
    options = compiler_options(manifest.backend, chip)
    jobs = []
    for binary, stages in manifest.binaries.items():
        model = manifest.model_of_stage(stages[0])
        jobs.append(
            CompileJob(
                folder=draft.folder,
                graphs={str(stage.compiled): stage.portable for stage in stages},
                binary=binary,
                provider_options=options,
                fingerprint=_fingerprint(draft, stages, model, options),
                must_share=model.shares_weights,
                runs=dict(trials),
            )
        )

    # The emulator runs as a binary is compiled, and never runs shared weights. So only those come from the build cache.
    cached = [job for job in jobs if job.must_share and manifest.backend == "npu"]
    by_binary = {}
    with progress.step("compile and emulate" if trials else "compile", sum(len(job.graphs) for job in jobs)) as advance:
        # These go first, as they are quick, and are those that the compiler may refuse.
        for job in jobs:
            if job not in cached:
                by_binary[job.binary] = (compile_job(job, chip, advance), False)
        if cached:
            tasks = [functools.partial(_compile_or_restore, job, chip, advance) for job in cached]
            sizes = [(draft.folder / next(iter(job.graphs.values())), len(job.graphs)) for job in cached]
            resources.release_memory()
            for job, compiled in zip(cached, side_by_side(tasks, compilers_at_once(sizes)), strict=True):
                by_binary[job.binary] = compiled
    done = [by_binary[job.binary] for job in jobs]

    draft.add_the_rest("compiled")

    placements = [binary.placement for binary, _ in done]
    saved = [binary.bytes_saved_by_sharing for binary, _ in done]
    compilation = Compilation(
        tools=provider.tool_versions(),
        placement=StoredPlacement(
            npu_nodes=sum(each.npu_nodes for each in placements), cpu_nodes=sum(each.cpu_nodes for each in placements)
        ),
        bytes_saved_by_sharing=None if None in saved else sum(filter(None, saved)),
        memory={job.binary: memory_of(each.info) for job, (each, _) in zip(jobs, done, strict=True) if each.info},
    )
    return compilation.changed(soc_model=chip.soc_model), sum(was_cached for _, was_cached in done)


def _weights_in(graph: Path) -> int:
    return sum(math.prod(tensor.dims) for tensor in onnx.load(graph, load_external_data=False).graph.initializer)


def _fingerprint(draft: Draft, stages: Sequence[StoredStage], model: StoredModel, options: Mapping[str, str]) -> str:
    """A hash of all that a binary is compiled from."""
    files = [*(stage.portable for stage in stages), model.weights]
    hashes = [draft.finished(name).sha256 for name in files if (draft.folder / name).exists()]
    return hashlib.sha256(repr((files, hashes, options)).encode()).hexdigest()[:24]


def _compile_or_restore(job: CompileJob, chip: Hexagon, advance: Advance) -> tuple[CompiledBinary, bool]:
    files = job.binary, *job.graphs
    with cache.entry(job.fingerprint, files, chip.htp_arch, provider.tool_versions()) as entry:
        if entry.has(_STEP):
            arrays = entry.load(_STEP)
            for name in files:
                (job.folder / name).write_bytes(arrays[name].data)
            advance(len(job.graphs))
            return _AS_JSON.validate_json(arrays[_REPORT].tobytes()), True
        compiled = compile_job(job, chip, advance)
        contents = {name: np.fromfile(job.folder / name, np.uint8) for name in files}
        entry.save(_STEP, {_REPORT: np.frombuffer(_AS_JSON.dump_json(compiled), np.uint8), **contents})
        return compiled, False
