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
from inlay.pipeline.llm.compile_parts import compile_parts
from inlay.pipeline.micro import compile as micro
from inlay.pipeline.micro.build import placement_warnings
from inlay.pipeline.targets import find_target
from inlay.results import BuildResult, NetworkBuildResult, Placement
from inlay.targets import Chip, Hexagon


def compile_bundle(folder: str | os.PathLike[str], target: str | None = None) -> BuildResult | NetworkBuildResult:
    """`inlay compile`: finish a bundle, or move it to another chip or compiler release. All or nothing."""
    bundle = Bundle.open(folder)
    chip = find_target(target) if target else bundle.manifest.target
    _check_chip(bundle, chip)
    with progress.timed() as seconds, staged(bundle.folder) as new:
        bundle = Bundle.open(folder)  # now that no other build can replace it
        earlier = bundle.manifest
        require_space(new, earlier.size("host") + 2 * earlier.size("portable"), bundle.folder)
        bundle.copy_files(new, "host", "portable")
        stale = tuple(entry.model_copy(update={"stale": True}) for entry in earlier.verified)
        manifest = earlier.model_copy(update={"target": chip, "verified": stale})
        if isinstance(chip, Hexagon):
            manifest = compile_graphs(new, manifest)
        else:
            manifest = micro.compile_files(new, manifest if chip == earlier.target else _unplaced(manifest), chip)
        manifest = seal(new, manifest, bundle.genai_config())
    return summarize(folder, manifest, seconds, placement_warnings(manifest) if manifest.is_micro else ())


def _check_chip(bundle: Bundle, chip: Chip) -> None:
    manifest, again = bundle.manifest, f"build it again, with --recipe {bundle.folder / RECIPE} --target {chip.name}"
    if isinstance(chip, Hexagon) == manifest.is_micro:
        raise InputError(f"{chip.name} takes another kind of file than {manifest.target.name}.", again)
    if not isinstance(chip, Hexagon):
        micro.require_compiler(chip)
        return
    provider.require_compiler(manifest.backend)
    if manifest.held_network and not chip.fp16 and "fp16" in manifest.network.operators:
        raise InputError(f"the bundle has fp16 operators, and the NPU of {chip.name} has no fp16.", again)


def _unplaced(manifest: Manifest) -> Manifest:
    """One chip's reasons do not explain another's."""
    graphs = tuple(
        graph.model_copy(update={"tflite": graph.int8.model_copy(update={"fallbacks": ()})})
        for graph in manifest.network.graphs
    )
    return manifest.model_copy(update={"held_network": manifest.network.model_copy(update={"graphs": graphs})})


def compile_graphs(folder: Path, manifest: Manifest, runs: Mapping[str, Trial] | None = None) -> Manifest:
    """`runs` are samples for the emulator, by compiled file."""
    return compile_counting(folder, manifest, runs)[0]


def compile_counting(folder: Path, manifest: Manifest, runs: Mapping[str, Trial] | None = None) -> tuple[Manifest, int]:
    """Also says how many of the binaries the build cache held."""
    options = compiler_options(manifest.backend, manifest.hexagon)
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
        if manifest.held_llm and manifest.backend == "npu":
            parts, reused = compile_parts(jobs, manifest.hexagon, advance)
        else:
            parts, reused = [compile_job(job, manifest.hexagon, advance) for job in jobs], 0
    saved = [part.bytes_saved_by_sharing for part in parts]
    compilation = Compilation(
        tools=provider.tool_versions(),
        soc_model=manifest.hexagon.soc_model,
        placement=Placement(
            npu_nodes=sum(part.placement.npu_nodes for part in parts),
            cpu_nodes=sum(part.placement.cpu_nodes for part in parts),
        ),
        bytes_saved_by_sharing=None if None in saved else sum(filter(None, saved)),
    )
    return manifest.model_copy(update={"compiled": compilation}), reused
