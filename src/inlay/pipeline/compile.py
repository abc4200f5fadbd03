"""Compile a bundle's portable graphs, for the NPU or the GPU, into binaries in which they share their weights."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from inlay import progress
from inlay.backends.qnn import provider
from inlay.backends.qnn.compile import compile_job, compiler_options
from inlay.backends.qnn.jobs import Job, Trial
from inlay.bundle.folder import Bundle
from inlay.bundle.layout import RECIPE
from inlay.bundle.manifest import Compilation, Manifest
from inlay.bundle.staging import require_space, staged
from inlay.errors import InputError
from inlay.pipeline.finish import seal, summarize
from inlay.results import BuildResult, NetworkBuildResult, Placement
from inlay.targets import Target


def compile_bundle(folder: str | os.PathLike[str], target: str | None = None) -> BuildResult | NetworkBuildResult:
    """`inlay compile`: finish a GPU bundle, or move a bundle to another chip or QNN release. All or nothing."""
    bundle = Bundle.open(folder)
    chip = Target.load(target) if target else bundle.manifest.target
    provider.require_compiler(bundle.manifest.backend)
    if bundle.manifest.held_network and not chip.fp16 and "fp16" in bundle.manifest.network.operators:
        raise InputError(
            f"the bundle has fp16 operators, and the NPU of {chip.name} has no fp16.",
            f"build it again for that chip, with --recipe {bundle.folder / RECIPE} --target {chip.name}",
        )
    with progress.timed() as seconds, staged(bundle.folder) as new:
        bundle = Bundle.open(folder)  # now that no other build can replace it
        earlier = bundle.manifest
        require_space(new, earlier.size("host") + 2 * earlier.size("portable"), bundle.folder)
        bundle.copy_files(new, "host", "portable")
        stale = tuple(entry.model_copy(update={"stale": True}) for entry in earlier.verified)
        manifest = compile_graphs(new, earlier.model_copy(update={"target": chip, "verified": stale}))
        manifest = seal(new, manifest, bundle.genai_config())
    return summarize(folder, manifest, seconds)


def compile_graphs(folder: Path, manifest: Manifest, runs: Mapping[str, Trial] | None = None) -> Manifest:
    """`runs` are samples for the emulator, by compiled file."""
    options = compiler_options(manifest.backend, manifest.target)
    jobs = [
        Job(
            folder=folder,
            graphs={graph.compiled: graph.portable for graph in graphs},
            binary=binary,
            provider_options=options,
            must_share=manifest.held_llm is not None,
            runs=dict(runs or {}),
        )
        for binary, graphs in manifest.binaries.items()
    ]
    with progress.step("compile and emulate" if runs else "compile", sum(len(job.graphs) for job in jobs)) as advance:
        parts = [compile_job(job, manifest.target, advance) for job in jobs]
    saved = [part.bytes_saved_by_sharing for part in parts]
    compilation = Compilation(
        tools=provider.tool_versions(),
        soc_model=manifest.target.soc_model,
        placement=Placement(
            npu_nodes=sum(part.placement.npu_nodes for part in parts),
            cpu_nodes=sum(part.placement.cpu_nodes for part in parts),
        ),
        bytes_saved_by_sharing=None if None in saved else sum(filter(None, saved)),
    )
    return manifest.model_copy(update={"compiled": compilation})
