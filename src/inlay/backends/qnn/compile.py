"""Compile graphs with Qualcomm's compiler, in a child process, so that its crash is an ordinary error."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from inlay.backends.qnn import provider
from inlay.backends.qnn.binary import BinaryInfo
from inlay.backends.qnn.child import WorkerError, events
from inlay.backends.qnn.jobs import BINARY_SUFFIX, CompileJob
from inlay.backends.qnn.spec import Hexagon
from inlay.errors import VendorError, disk_full, is_full
from inlay.logs import vendor_log
from inlay.progress import Advance
from inlay.results import Placement, Processor


@dataclass(frozen=True)
class CompiledBinary:
    placement: Placement
    info: BinaryInfo | None  # The GPU's binary tells nothing.

    @property
    def bytes_saved_by_sharing(self) -> int | None:
        if self.info is None:
            return None
        shared = [graph.shared_weight_bytes for graph in self.info.graphs]
        return sum(shared) - max(shared)


def compiler_options(processor: Processor, target: Hexagon) -> dict[str, str]:
    options = dict(provider.provider_options(processor, target))
    if processor == "npu":
        options["htp_graph_finalization_optimization_mode"] = "3"
    return options


def compile_job(job: CompileJob, target: Hexagon, advance: Advance, log: Path | None = None) -> CompiledBinary:
    """Run the job, advancing once a graph, then hold an HTP binary's own metadata to what was asked for."""
    provider.plugin()
    npu_nodes = 0
    cpu_nodes = 0
    info = None
    try:
        with _detour(job), contextlib.closing(events(job, log or vendor_log())) as answers:
            for event in answers:
                if event.graph:
                    npu_nodes += event.graph.npu_nodes
                    cpu_nodes += event.graph.cpu_nodes
                    advance(1)
                if event.binary:
                    info = event.binary
    except WorkerError as failure:
        raise _failure(job, str(failure)) from None
    if not all((job.folder / name).is_file() for name in (job.binary, *job.graphs)):
        raise _failure(job, "ended without writing a binary")
    if info:
        _check_metadata(job, info, target)
    return CompiledBinary(Placement(npu_nodes, cpu_nodes), info)


@contextlib.contextmanager
def _detour(job: CompileJob) -> Iterator[None]:
    """The empty folder through which the job's paths lead. A compiler that crashes could not remove it itself."""
    if not job.fingerprint:
        yield
        return
    folder = job.folder / job.fingerprint
    folder.mkdir()
    try:
        yield
    finally:
        folder.rmdir()


def compile_apart(graph: Path, folder: Path, target: Hexagon, advance: Advance) -> Path:
    """Compile one graph into a binary of its own, and return its wrapper model."""
    job = single_graph_job(graph, folder, compiler_options("npu", target))
    compile_job(job, target, advance)
    return folder / graph.name


def single_graph_job(graph: Path, folder: Path, provider_options: dict[str, str], verbose: bool = False) -> CompileJob:
    graphs = {graph.name: str(graph.absolute())}
    return CompileJob(
        folder=folder,
        graphs=graphs,
        binary=graph.stem + BINARY_SUFFIX,
        provider_options=provider_options,
        verbose=verbose,
    )


def _failure(job: CompileJob, what: str) -> Exception:
    # The compiler does not check its writes, so a full disk shows as any other failure.
    for folder in (job.folder, Path(tempfile.gettempdir())):
        if is_full(folder):
            return disk_full(folder)
    return VendorError(
        f"Qualcomm's compiler, working on {job.binary}, {what.rstrip('.')}.",
        f"read its log, {vendor_log()}; a smaller --shape, --context-length or --prefill-length asks less of it",
    )


def _check_metadata(job: CompileJob, info: BinaryInfo, target: Hexagon) -> None:
    """The compiler falls back to other settings without a word, so the binary is asked what it is."""

    def check(setting: str, found: set[int], wanted: int) -> None:
        if found == {wanted}:
            return
        values = ", ".join(str(value) for value in sorted(found))
        raise VendorError(
            f"{job.binary} was compiled with {setting} {values}, where {wanted} was asked for {target.name}.",
            f"check the target's spec against the compiler's log, {vendor_log()}",
        )

    check("soc_model", {info.soc_model}, target.soc_model)
    check("htp_arch", {info.htp_arch}, target.htp_arch)
    check("vtcm_mb", {graph.vtcm_mb for graph in info.graphs}, target.vtcm_mb)
    check("a graph count of", {len(info.graphs)}, len(job.graphs))
    all_share = all(graph.shared_weight_bytes for graph in info.graphs)
    if job.must_share and len(info.graphs) > 1 and not all_share:
        raise _failure(job, "did not share the weights between the graphs")
