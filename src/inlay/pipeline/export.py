"""`inlay export`: the part of a bundle that an application ships, or the part that runs with no NPU."""

from pathlib import Path
from typing import Literal

from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.staging import staged
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.pipeline.finish import seal
from inlay.pipeline.local_paths import without_local_paths
from inlay.results import ExportResult
from inlay.tasks.registry import task_of
from inlay.verdicts import Judgement


def export(
    folder: PathLike,
    output: Path,
    purpose: Literal["device", "cpu"],
    *,
    force: bool = False,
    sample: Path | None = None,
) -> ExportResult:
    """`sample` is data of the user's, for a device's self-test to hold in place of a made-up input."""
    if sample and purpose == "cpu":
        raise InputError("only an export for a device has a self-test.", "leave out --sample")
    bundle = Bundle.open(folder)
    if output.expanduser().resolve().is_relative_to(bundle.folder.resolve()):
        raise InputError(f"{output} is the bundle's own folder, or lies inside it.", "choose another folder with -o")
    judgement = bundle.manifest.judgement
    if purpose == "device" and judgement.verdict == "wrong" and not force:
        raise InputError(f"the verdict on {folder} is wrong. {judgement.reason}", "mend the bundle, or add --force")
    faults = [f"The verdict is {judgement.verdict}. {judgement.reason}"] if judgement.to(Judgement).is_a_fault else []
    tools = task_of(bundle).tools()
    toolchain = toolchain_for(chip_of(bundle))
    handover = tools.handover(bundle, sample)
    manifest = without_local_paths(bundle.manifest.changed(compiled=None) if purpose == "cpu" else bundle.manifest)
    with staged(output) as new:
        draft = Draft(new, output)
        draft.require_space(manifest.size(*manifest.device_roles))
        draft.copy_from(bundle, *manifest.device_roles)
        shipped = toolchain.ship(draft, manifest, handover, loader_for(bundle), for_device=purpose == "device")
        manifest = seal(draft, manifest, tools, toolchain, bundle.folder, for_cpu=purpose == "cpu")
    return ExportResult(
        output=str(output),
        purpose=purpose,
        files=tuple(manifest.files),
        bytes=sum(file.bytes for file in manifest.files.values()),
        warnings=(*faults, *shipped.warnings),
        operators=tuple(shipped.operators),
        next=shipped.next_step,
    )
