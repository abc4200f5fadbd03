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
from inlay.backends.qnn.child import run_in_parallel
from inlay.backends.qnn.compile import CompiledBinary, compile_job, compiler_options
from inlay.backends.qnn.jobs import CompileJob, Trial
from inlay.backends.qnn.memory import memory_of
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.manifest import Compilation, Manifest, StoredModel, StoredPlacement, StoredStage
from inlay.bundle.pending import PendingBundle
from inlay.progress import Advance

_STEP = "compiled"
_REPORT = "report"
_AS_JSON = TypeAdapter(CompiledBinary)


def compiler_memory(weights: int, graphs: int) -> int:
    """The compiler's peak bytes, fitted to measurements. Every graph of a binary stays until the last is compiled."""
    return 300 * 2**20 + weights * (5 + 3 * graphs)


def weights_that_compile_in(memory: int, graphs: int) -> int:
    fixed = compiler_memory(0, graphs)
    bytes_a_weight = compiler_memory(1, graphs) - fixed
    return (memory - fixed) // bytes_a_weight


def compilers_at_once(jobs: Sequence[tuple[Path, int]]) -> int:
    """How many compilers this machine has room for. Each job is one of its graphs, and the number that it has."""
    if len(jobs) < 2:
        return 1
    peaks = [compiler_memory(_weights_in(graph), graph_count) for graph, graph_count in jobs]
    return resources.jobs_at_once(max(peaks))


def compile_binaries(
    pending: PendingBundle, manifest: Manifest, chip: Hexagon, trials: Mapping[str, Trial]
) -> tuple[Compilation, int]:
    """Compile every binary, and count those that the build cache held. `trials` are for the emulator, by file."""
    options = compiler_options(manifest.backend, chip)
    jobs = []
    for binary, stages in manifest.binaries.items():
        model = manifest.model_of_stage(stages[0])
        jobs.append(
            CompileJob(
                folder=pending.folder,
                graphs={str(stage.compiled): stage.portable for stage in stages},
                binary=binary,
                provider_options=options,
                fingerprint=_fingerprint(pending, stages, model, options),
                must_share=model.shares_weights,
                runs=dict(trials),
            )
        )

    # The emulator runs as a binary is compiled, and never runs shared weights. So only those come from the build cache.
    cacheable = [job for job in jobs if job.must_share and manifest.backend == "npu"]
    title = "compile and emulate" if trials else "compile"
    graph_count = sum(len(job.graphs) for job in jobs)
    compiled = {}
    restored_count = 0
    with progress.step(title, graph_count) as advance:
        # These go first, as they are quick, and are those that the compiler may refuse.
        for job in jobs:
            if job not in cacheable:
                compiled[job.binary] = compile_job(job, chip, advance)
        if cacheable:
            results = _compile_in_parallel(cacheable, chip, advance)
            for job, (result, was_restored) in zip(cacheable, results, strict=True):
                compiled[job.binary] = result
                if was_restored:
                    restored_count += 1

    pending.add_the_rest("compiled")
    in_order = {job.binary: compiled[job.binary] for job in jobs}
    return _compilation(in_order, chip), restored_count


def _compile_in_parallel(
    jobs: Sequence[CompileJob], chip: Hexagon, advance: Advance
) -> list[tuple[CompiledBinary, bool]]:
    """Each job's binary, and whether the build cache held it."""
    tasks = []
    sizes = []
    for job in jobs:
        tasks.append(functools.partial(_compile_or_restore, job, chip, advance))
        graphs = list(job.graphs.values())
        sizes.append((job.folder / graphs[0], len(graphs)))
    resources.release_memory()
    return run_in_parallel(tasks, compilers_at_once(sizes))


def _compilation(binaries: Mapping[str, CompiledBinary], chip: Hexagon) -> Compilation:
    """What the manifest records of these binaries, which are given by name."""
    npu_nodes = 0
    cpu_nodes = 0
    bytes_saved: int | None = 0
    memory = {}
    for name, binary in binaries.items():
        npu_nodes += binary.placement.npu_nodes
        cpu_nodes += binary.placement.cpu_nodes
        if bytes_saved is None or binary.bytes_saved_by_sharing is None:
            bytes_saved = None
        else:
            bytes_saved += binary.bytes_saved_by_sharing
        if binary.info:
            memory[name] = memory_of(binary.info)
    compilation = Compilation(
        tools=provider.tool_versions(),
        placement=StoredPlacement(npu_nodes=npu_nodes, cpu_nodes=cpu_nodes),
        bytes_saved_by_sharing=bytes_saved,
        memory=memory,
    )
    return compilation.changed(soc_model=chip.soc_model)


def _weights_in(graph: Path) -> int:
    initializers = onnx.load(graph, load_external_data=False).graph.initializer
    return sum(math.prod(tensor.dims) for tensor in initializers)


def _fingerprint(
    pending: PendingBundle, stages: Sequence[StoredStage], model: StoredModel, options: Mapping[str, str]
) -> str:
    """A hash of all that a binary is compiled from."""
    files = [stage.portable for stage in stages]
    files.append(model.weights)
    hashes = [pending.finished(name).sha256 for name in files if (pending.folder / name).exists()]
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
        report = np.frombuffer(_AS_JSON.dump_json(compiled), np.uint8)
        entry.save(_STEP, {_REPORT: report, **contents})
        return compiled, False
