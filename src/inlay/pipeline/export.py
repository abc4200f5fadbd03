"""`inlay export`: the part of a bundle that an application ships, or the part that runs with no NPU."""

import functools
from pathlib import Path
from typing import Literal

from inlay.backends.handover import Handover, refuse_sample
from inlay.backends.registry import chip_of, loader_for, toolchain_for
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.bundle.replacing import bundle_in, refuse_to_lose
from inlay.bundle.staging import OTHER_OUTPUT, staged
from inlay.bundle.turns import turn_to_read
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.pipeline.anonymous import without_local_paths
from inlay.pipeline.finish import seal
from inlay.results import ExportResult
from inlay.tasklib.networks.reporting import trial_of_each_graph
from inlay.tasklib.registry import task_of
from inlay.tasklib.tools import HandsOver, TaskTools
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
    _check_replaceable(bundle, output.expanduser().resolve())  # A refusal should not wait for the bundle's turn.
    with turn_to_read(bundle.folder):
        return _export(Bundle.open(folder), output, purpose, force, sample)


def _export(
    bundle: Bundle, output: Path, purpose: Literal["device", "cpu"], force: bool, sample: Path | None
) -> ExportResult:
    judgement = bundle.manifest.judgement
    if purpose == "device" and judgement.verdict == "wrong" and not force:
        raise InputError(
            f"the verdict on {bundle.folder} is wrong. {judgement.reason}", "mend the bundle, or add --force"
        )
    warnings = []
    if judgement.to(Judgement).is_a_fault:
        warnings.append(f"The verdict is {judgement.verdict}. {judgement.reason}")
    tools = task_of(bundle).tools()
    toolchain = toolchain_for(chip_of(bundle))
    handover = _handover(bundle, tools, sample)

    manifest = without_local_paths(bundle.manifest)
    if purpose == "cpu":
        manifest = manifest.changed(compiled=None)
    manifest = manifest.changed(exported_from=bundle.folder.name)
    with staged(output, functools.partial(_check_replaceable, bundle)) as new:
        pending = PendingBundle(new, output)
        pending.require_space(manifest.size(*manifest.device_roles))
        pending.copy_from(bundle, *manifest.device_roles)
        shipped = toolchain.ship(pending, manifest, handover, loader_for(bundle), for_device=purpose == "device")
        manifest = seal(pending, manifest, tools, toolchain, bundle.folder, for_cpu=purpose == "cpu")
    return ExportResult(
        output=str(output),
        purpose=purpose,
        files=tuple(manifest.files),
        bytes=sum(file.bytes for file in manifest.files.values()),
        warnings=(*warnings, *shipped.warnings),
        operators=tuple(shipped.operators),
        next=shipped.next_step,
    )


def _handover(bundle: Bundle, tools: TaskTools, sample: Path | None) -> Handover:
    if isinstance(tools, HandsOver):
        return tools.handover(bundle, sample.expanduser() if sample else None)
    refuse_sample(bundle.folder, sample)
    return Handover("inlay.Session", [], functools.partial(trial_of_each_graph, bundle, {}))


def _check_replaceable(bundle: Bundle, destination: Path) -> None:
    """An export takes the place only of an earlier export of the same model."""
    if (destination / layout.MANIFEST).exists():
        there = bundle_in(destination)
        if there is None or not there.manifest.is_an_export:
            raise InputError(f"{destination} is a bundle of its own, and would be lost.", OTHER_OUTPUT)
        if not _is_of_the_same_model(there.manifest, bundle):
            raise InputError(
                f"{destination} is the export of another model, {there.manifest.source.name}, and would be lost.",
                f"remove it, or {OTHER_OUTPUT}",
            )
    refuse_to_lose(destination, (), OTHER_OUTPUT)


def _is_of_the_same_model(earlier: Manifest, bundle: Bundle) -> bool:
    """A model that was trained further has other weights, and keeps its name and that of its bundle."""
    source = without_local_paths(bundle.manifest).source
    has_the_same_names = (earlier.source.name, earlier.exported_from) == (source.name, bundle.folder.name)
    return has_the_same_names or earlier.source == source
