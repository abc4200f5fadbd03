"""Compile a bundle's portable graphs, for the NPU or the GPU: one binary a part, holding its prefill and decode."""

from __future__ import annotations

import os
from pathlib import Path

from inlay import progress
from inlay.backends.qnn import provider
from inlay.backends.qnn.compile import compile_job, compiler_options
from inlay.backends.qnn.jobs import Job
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Compilation, Manifest
from inlay.bundle.staging import require_space, staged
from inlay.pipeline.finish import seal, summarize
from inlay.results import BuildResult, Placement
from inlay.targets import Target


def compile_bundle(folder: str | os.PathLike[str], target: str | None = None) -> BuildResult:
    """`inlay compile`: finish a GPU bundle, or move a bundle to another chip or QNN release. All or nothing."""
    bundle = Bundle.open(folder)
    chip = Target.load(target) if target else bundle.manifest.target
    provider.require_compiler(bundle.manifest.backend)
    with progress.timed() as seconds, staged(bundle.folder) as new:
        bundle = Bundle.open(folder)  # now that no other build can replace it
        earlier = bundle.manifest
        require_space(new, earlier.size("host") + 2 * earlier.size("portable"), bundle.folder)
        bundle.copy_files(new, "host", "portable")
        stale = tuple(entry.model_copy(update={"stale": True}) for entry in earlier.verified)
        manifest = compile_graphs(new, earlier.model_copy(update={"target": chip, "verified": stale}))
        manifest = seal(new, manifest, bundle.genai_config())
    return summarize(folder, manifest, seconds)


def compile_graphs(folder: Path, manifest: Manifest) -> Manifest:
    llm, options, parts = manifest.llm, compiler_options(manifest.backend, manifest.target), []
    with progress.step("compile", len(llm.graphs)) as advance:
        for part in llm.parts:
            graphs = {graph.compiled: graph.portable for graph in (part.prefill, part.decode)}
            job = Job(folder=folder, graphs=graphs, binary=part.binary, provider_options=options)
            parts.append(compile_job(job, manifest.target, advance))
    saved = [part.bytes_saved_by_sharing for part in parts]
    compilation = Compilation(
        tools=provider.tool_versions(),
        placement=Placement(
            npu_nodes=sum(part.placement.npu_nodes for part in parts),
            cpu_nodes=sum(part.placement.cpu_nodes for part in parts),
        ),
        bytes_saved_by_sharing=None if None in saved else sum(filter(None, saved)),
    )
    return manifest.model_copy(update={"compiled": compilation})
