"""Compile a bundle's context binaries: side by side where there is room, and only those not in the build cache."""

import contextlib
import functools
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from inlay import cache, progress, resources
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import run_in_parallel
from inlay.backends.qnn.compile import CompiledBinary, compile_job, compiler_options
from inlay.backends.qnn.compiler_room import compilers_at_once
from inlay.backends.qnn.estimate import network_stages, reference_ms
from inlay.backends.qnn.jobs import CompileJob, Trial
from inlay.backends.qnn.memory import memory_of
from inlay.backends.qnn.spec import Hexagon
from inlay.bundle.manifest import Compilation, Manifest, StoredModel, StoredPlacement, StoredStage
from inlay.bundle.pending import PendingBundle
from inlay.errors import VendorError
from inlay.progress import Advance

_STEP = "compiled"
_REPORT = "report"
_AS_JSON = TypeAdapter(CompiledBinary)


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
    others = [job for job in jobs if job not in cacheable]
    timed_files = []
    if manifest.backend == "npu" and provider.has_cost_model():
        timed_files = network_stages(manifest)
    graph_count = sum(len(job.graphs) for job in jobs) + len(timed_files)
    restored_count = 0
    with progress.step(title, graph_count) as advance:
        # These go first, as they are quick, and are those that the compiler may refuse.
        compiled, times = _compile_and_estimate(others, pending.folder, timed_files, chip, advance)
        if cacheable:
            results = _compile_in_parallel(cacheable, chip, advance)
            for job, (result, was_restored) in zip(cacheable, results, strict=True):
                compiled[job.binary] = result
                if was_restored:
                    restored_count += 1

    pending.add_the_rest("compiled")
    in_order = {job.binary: compiled[job.binary] for job in jobs}
    return _compilation(in_order, chip).changed(reference_ms=times), restored_count


def _compile_and_estimate(
    jobs: Sequence[CompileJob], folder: Path, timed_files: Sequence[str], chip: Hexagon, advance: Advance
) -> tuple[dict[str, CompiledBinary], dict[str, float]]:
    """Each job's binary, and each file's estimate for the reference chip. They are made side by side."""
    binaries = {}
    times = {}

    def compile_one(job: CompileJob) -> None:
        binaries[job.binary] = compile_job(job, chip, advance)

    def estimate_one(file: str) -> None:
        # The reference chip may refuse what the target takes. The toolchain then warns that the time is missing.
        with contextlib.suppress(VendorError):
            times[file] = reference_ms(folder / file, advance)

    tasks = [functools.partial(compile_one, job) for job in jobs]
    tasks += [functools.partial(estimate_one, file) for file in timed_files]
    sizes = [_size_of(job) for job in jobs]
    sizes += [(folder / file, 1) for file in timed_files]
    run_in_parallel(tasks, compilers_at_once(sizes))
    return binaries, {file: times[file] for file in timed_files if file in times}


def _size_of(job: CompileJob) -> tuple[Path, int]:
    graphs = list(job.graphs.values())
    return job.folder / graphs[0], len(graphs)


def _compile_in_parallel(
    jobs: Sequence[CompileJob], chip: Hexagon, advance: Advance
) -> list[tuple[CompiledBinary, bool]]:
    """Each job's binary, and whether the build cache held it."""
    tasks = [functools.partial(_compile_or_restore, job, chip, advance) for job in jobs]
    resources.release_memory()
    return run_in_parallel(tasks, compilers_at_once([_size_of(job) for job in jobs]))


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
