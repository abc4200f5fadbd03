"""`inlay export`: the part of a bundle that an application ships, or the part that runs with no NPU."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Literal

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Role
from inlay.bundle.staging import require_space, staged
from inlay.errors import InputError
from inlay.pipeline.finish import seal
from inlay.pipeline.micro.firmware import write_firmware
from inlay.results import ExportResult


def export(folder: str | os.PathLike[str], output: Path, purpose: Literal["device", "cpu"]) -> ExportResult:
    bundle = Bundle.open(folder)
    if output.expanduser().resolve().is_relative_to(bundle.folder.resolve()):
        raise InputError(f"{output} is the bundle's own folder, or lies inside it.", "choose another folder with -o")
    manifest, warnings, operators = bundle.manifest, [], list[str]()
    roles: tuple[Role, ...] = manifest.device_roles
    if purpose == "cpu":
        manifest, roles = manifest.model_copy(update={"compiled": None}), ("host", "portable")
    elif manifest.compiled is None and not manifest.is_micro:
        warnings.append(
            "The bundle is not compiled, so the device will compile it at every start; see `inlay compile`."
        )
    with staged(output) as new:
        require_space(new, manifest.size(*roles), output)
        bundle.copy_files(new, *roles)
        if manifest.is_micro and purpose == "device":
            operators, warnings = write_firmware(new, manifest)
        manifest = seal(new, manifest, bundle.genai_config(), for_cpu=purpose == "cpu")
    return ExportResult(
        output=str(output),
        purpose=purpose,
        files=tuple(manifest.files),
        bytes=sum(file.bytes for file in manifest.files.values()),
        warnings=tuple(warnings),
        operators=tuple(operators),
    )
