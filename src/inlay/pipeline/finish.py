"""The last steps of every command that writes a bundle."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w

from inlay import progress
from inlay.bundle import layout
from inlay.bundle.folder import list_files, write_manifest
from inlay.bundle.manifest import Manifest
from inlay.load.recipe import Recipe
from inlay.logs import vendor_log
from inlay.pipeline.llm.genai_config import write_genai_config
from inlay.results import BuildResult, GraphSummary, NetworkBuildResult, Placement, SampleRun, Sizes
from inlay.targets import built_in_targets

_CPU_STAGES = ("embedding lookup", "attention mask", "cache write")


@dataclass(frozen=True)
class Built:
    """A folder that has all its graphs, and is still to be sealed."""

    manifest: Manifest
    warnings: Sequence[str]
    sample: SampleRun | None = None
    genai_config: Mapping[str, Any] = field(default_factory=dict)
    recipe: Recipe | None = None  # with the defaults that the build settled
    reused_steps: int = 0


def seal(folder: Path, manifest: Manifest, genai_config: Mapping[str, Any], *, for_cpu: bool = False) -> Manifest:
    """Write the recipe, and genai's config over the user's earlier one, then the manifest with every file's hash."""
    with progress.step("write the bundle"):
        if manifest.held_llm:
            write_genai_config(folder, manifest, genai_config, for_cpu=for_cpu)
        if manifest.recipe:
            chip = manifest.target
            target = chip.name if chip in built_in_targets() else chip.model_dump(mode="json")
            (folder / layout.RECIPE).write_bytes(
                tomli_w.dumps({"target": target, **manifest.recipe}).encode(errors="replace")
            )
        manifest = manifest.model_copy(update={"files": list_files(folder)})
        write_manifest(folder, manifest)
    return manifest


def summarize(
    output: str | os.PathLike[str],
    manifest: Manifest,
    seconds: dict[str, float],
    warnings: Sequence[str] = (),
    sample: SampleRun | None = None,
    reused_steps: int = 0,
) -> BuildResult | NetworkBuildResult:
    llm, compiled = manifest.held_llm, manifest.compiled
    shared_data = manifest.files[layout.PORTABLE_DATA].bytes * (len(llm.graphs) // len(llm.parts) - 1) if llm else 0
    common: dict[str, Any] = {
        "output": os.fspath(output),
        "revision": manifest.source.revision,
        "target": manifest.target.name,
        "backend": manifest.backend,
        "precision": manifest.precision,
        "compiled": compiled is not None,
        "bytes": Sizes(
            device=manifest.size(*manifest.device_roles),
            binaries=sum(manifest.files[binary].bytes for binary in manifest.binaries) if compiled else 0,
            portable=manifest.size("portable"),
            saved_by_sharing=compiled.bytes_saved_by_sharing if compiled else shared_data,
        ),
        "seconds": seconds,
        "log": str(vendor_log()),
        "warnings": tuple(warnings),
    }
    if llm:
        return BuildResult(
            **common,
            model=manifest.source.name,
            context_length=llm.context_length,
            prefill_length=llm.prefill_length,
            parts=len(llm.parts),
            calibration_tokens=manifest.calibration.tokens,
            placement=compiled.placement if compiled else None,
            cpu_stages=_CPU_STAGES,
            context_lengths=tuple(llm.contexts),
            bits_per_weight=llm.bits_per_weight,
            reused_steps=reused_steps,
        )
    network = manifest.network
    records = [graph.tflite for graph in network.graphs if graph.tflite]
    return NetworkBuildResult(
        **common,
        model=", ".join(dict.fromkeys(graph.source.name for graph in network.graphs)),
        operators=network.operators,
        graphs=tuple(
            GraphSummary(
                graph.name,
                {spec.name: spec.shape for spec in graph.inputs},
                tuple("cpu" if isinstance(stage, str) else "npu" for stage in graph.stages),
            )
            for graph in network.graphs
        ),
        calibration_samples=manifest.calibration.samples,
        placement=Placement(
            npu_nodes=compiled.placement.npu_nodes if compiled else sum(each.npu_operators for each in records),
            cpu_nodes=len(network.fallbacks),
            partitions=max(each.tflite.partitions if each.tflite else len(each.npu_stages) for each in network.graphs),
            fallbacks=network.fallbacks,
        ),
        rewrites=network.rewrites,
        repair_costs=network.repair_costs,
        sample=sample,
        estimate=records[0].estimate if records else None,
    )
