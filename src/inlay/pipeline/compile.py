"""`inlay compile`: finish a bundle, or move it to another chip or compiler release. All or nothing."""

from dataclasses import replace
from pathlib import Path

from inlay import progress
from inlay.backends.registry import chip_of, find_target, loader_for, toolchain_for
from inlay.bundle import layout
from inlay.bundle.draft import Draft
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NOT_RUN, StoredJudgement
from inlay.bundle.replacing import edited_files, refuse_to_lose
from inlay.bundle.staging import staged
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.samples.sample_files import listed
from inlay.pipeline.evidence import within_findings
from inlay.pipeline.finish import report, seal
from inlay.pipeline.moving import compile_moved
from inlay.results import BuildResult, NetworkBuildResult
from inlay.tasklib.registry import task_of
from inlay.verdicts import Judgement


def compile_bundle(folder: PathLike, target: str | None = None) -> BuildResult | NetworkBuildResult:
    bundle = Bundle.open(folder)
    earlier = chip_of(bundle)
    chip = find_target(target) if target else earlier
    toolchain = toolchain_for(chip)
    build_again = f"build it again, with --recipe {bundle.folder / layout.RECIPE} --target {chip.name}"
    if toolchain.portable_form != toolchain_for(earlier).portable_form:
        raise InputError(f"{chip.name} takes another kind of file than {earlier.name}.", build_again)
    toolchain.require_compiler(bundle.manifest, build_again)

    with progress.timed() as seconds, staged(bundle.folder, _check_replaceable, in_place=True) as new:
        bundle = Bundle.open(folder)  # now that no other build can replace it
        loader_for(bundle)  # refuses a manifest that its back end cannot read
        tools = task_of(bundle).tools()
        edited = edited_files(bundle)
        manifest = bundle.manifest
        draft = Draft(new, bundle.folder)
        draft.require_space(manifest.size("host") + 2 * manifest.size("portable"))
        draft.copy_from(bundle, "host", "config", "portable")
        manifest = manifest.changed(verified=tuple(each.changed(stale=True) for each in manifest.verified))
        if manifest.judgement.verdict == "good" and manifest.judgement.ran_on != "cpu":  # It was of the earlier binary.
            manifest = manifest.changed(judgement=manifest.judgement.changed(**dict(NOT_RUN)))
        if chip == earlier:
            compiled = toolchain.compile(draft, manifest, {})
        else:
            compiled = compile_moved(draft, manifest, toolchain, build_again)
        manifest = compiled.manifest.changed(exported_from=None)  # It is a bundle again, with graphs of both kinds.
        if compiled.runtime_check and compiled.runtime_check.is_a_fault:
            judgement = manifest.judgement.to(Judgement).seconded_by(compiled.runtime_check)
            manifest = manifest.changed(judgement=StoredJudgement.of(judgement))
        manifest = seal(draft, within_findings(manifest), tools, toolchain, bundle.folder, edited=edited)
    warnings = _left_out(bundle)
    if layout.RECIPE in edited and chip != earlier:
        warnings.append(f"{layout.RECIPE} has your changes, so it is kept as it is, with the target that it had.")
    return report(tools, toolchain, replace(compiled, manifest=manifest), folder, seconds, warnings)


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
