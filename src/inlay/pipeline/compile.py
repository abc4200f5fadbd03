"""`inlay compile`: finish a bundle, or move it to another chip or compiler release. All or nothing."""

from pathlib import Path

from inlay import progress
from inlay.backends.registry import chip_of, find_target, loader_for, toolchain_for
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NOT_RUN, Manifest, StoredJudgement
from inlay.bundle.pending import PendingBundle
from inlay.bundle.replacing import edited_files, refuse_to_lose
from inlay.bundle.staging import staged
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.samples.sample_files import listed
from inlay.pipeline.evidence import within_findings
from inlay.pipeline.finish import build_result, seal
from inlay.pipeline.moving import compile_moved
from inlay.results import BuildResult
from inlay.tasklib.registry import task_of
from inlay.verdicts import Judgement


def compile_bundle(folder: PathLike, target: str | None = None) -> BuildResult:
    bundle = Bundle.open(folder)
    earlier_chip = chip_of(bundle)
    chip = find_target(target) if target else earlier_chip
    toolchain = toolchain_for(chip)
    build_again = f"build it again, with --recipe {bundle.folder / layout.RECIPE} --target {chip.name}"
    if toolchain.portable_form != toolchain_for(earlier_chip).portable_form:
        raise InputError(f"{chip.name} takes another kind of file than {earlier_chip.name}.", build_again)
    toolchain.require_compiler(bundle.manifest, build_again)

    with progress.timed() as seconds, staged(bundle.folder, _check_replaceable, in_place=True) as new:
        bundle = Bundle.open(folder)  # No other command can replace it from here on.
        loader_for(bundle)  # This refuses a manifest that its back end cannot read.
        tools = task_of(bundle).tools()
        edited = edited_files(bundle)
        pending = PendingBundle(new, bundle.folder)
        pending.require_space(bundle.manifest.size("host") + 2 * bundle.manifest.size("portable"))
        pending.copy_from(bundle, "host", "config", "portable")

        manifest = _without_evidence_of_the_binary(bundle.manifest)
        if chip == earlier_chip:
            compiled = toolchain.compile(pending, manifest, {})
        else:
            compiled = compile_moved(pending, manifest, toolchain, build_again)
        # An export that is compiled has graphs of both kinds, and so is a bundle again.
        manifest = compiled.manifest.changed(exported_from=None)
        if compiled.runtime_check and compiled.runtime_check.is_a_fault:
            judgement = manifest.judgement.to(Judgement).seconded_by(compiled.runtime_check)
            manifest = manifest.changed(judgement=StoredJudgement.of(judgement))
        manifest = seal(pending, within_findings(manifest), tools, toolchain, bundle.folder, edited=edited)

    warnings = _left_out(bundle)
    if layout.RECIPE in edited and chip != earlier_chip:
        warnings.append(f"{layout.RECIPE} has your changes, so it is kept as it is, with the target that it had.")
    warnings += compiled.warnings
    sealed = Bundle(bundle.folder, manifest)
    return build_result(sealed, folder, seconds, warnings=warnings, reused_steps=compiled.reused_steps)


def _without_evidence_of_the_binary(manifest: Manifest) -> Manifest:
    """What ran on the emulator or on a device was the binary that is about to be replaced."""
    manifest = manifest.changed(verified=tuple(record.changed(stale=True) for record in manifest.verified))
    if manifest.judgement.verdict == "good" and manifest.judgement.ran_on != "cpu":
        return manifest.changed(judgement=manifest.judgement.changed(**dict(NOT_RUN)))
    return manifest


def _check_replaceable(destination: Path) -> None:
    """The config files are carried over, with whatever the user has changed in them."""
    files = Bundle.open(destination).manifest.files
    kept = [name for name, file in files.items() if file.role == "config"]
    refuse_to_lose(destination, kept, "compile a copy that has only the bundle's own files")


def _left_out(bundle: Bundle) -> list[str]:
    """What an export made for the uncompiled graphs would mislead once they are compiled."""
    names = [name for name, file in bundle.manifest.files.items() if file.role in ("application", "firmware")]
    if not names:
        return []
    return [f"{listed(names)} were made for the earlier files, and are gone; `inlay export` writes them anew."]
