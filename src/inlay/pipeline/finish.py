"""The last steps of every command that writes a bundle."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from inlay import progress
from inlay.bundle import layout
from inlay.bundle.folder import list_files, write_manifest
from inlay.bundle.manifest import Manifest
from inlay.logs import vendor_log
from inlay.pipeline.genai_config import write_genai_config
from inlay.results import BuildResult, Sizes

_CPU_STAGES = ("embedding lookup", "attention mask", "cache write")


def seal(folder: Path, manifest: Manifest, genai_config: Mapping[str, Any], *, for_cpu: bool = False) -> Manifest:
    """Write genai's config over the user's earlier one, then the manifest with every file's hash."""
    with progress.step("write the bundle"):
        write_genai_config(folder, manifest, genai_config, for_cpu=for_cpu)
        manifest = manifest.model_copy(update={"files": list_files(folder)})
        write_manifest(folder, manifest)
    return manifest


def summarize(
    output: str | os.PathLike[str], manifest: Manifest, seconds: dict[str, float], warnings: Sequence[str] = ()
) -> BuildResult:
    llm, compiled = manifest.llm, manifest.compiled
    shared_data = manifest.files[layout.PORTABLE_DATA].bytes if llm.prefill_length > 1 else 0
    return BuildResult(
        output=os.fspath(output),
        model=manifest.source.name,
        revision=manifest.source.revision,
        target=manifest.target.name,
        backend=manifest.backend,
        precision=manifest.precision,
        context_length=llm.context_length,
        prefill_length=llm.prefill_length,
        parts=len(llm.parts),
        calibration_tokens=manifest.calibration.tokens,
        compiled=compiled is not None,
        placement=compiled.placement if compiled else None,
        cpu_stages=_CPU_STAGES,
        bytes=Sizes(
            device=manifest.size(*manifest.device_roles),
            binaries=sum(manifest.files[part.binary].bytes for part in llm.parts) if compiled else 0,
            portable=manifest.size("portable"),
            saved_by_sharing=compiled.bytes_saved_by_sharing if compiled else shared_data,
        ),
        seconds=seconds,
        log=str(vendor_log()),
        warnings=tuple(warnings),
    )
