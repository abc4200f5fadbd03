"""The faults that checks have found in a bundle. Each stands until the samples that found it pass."""

import hashlib
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, StoredFault, StoredJudgement, StoredSamples
from inlay.errors import explain_os_errors
from inlay.files import PathLike, sha256
from inlay.load.samples.sample_files import files_under
from inlay.tasklib.program import Program
from inlay.tasklib.recipes import calibration_still_there
from inlay.tasklib.registry import task_of
from inlay.tasklib.scores import BUILT_IN_TEXT, VerifyOptions
from inlay.verdicts import Judgement, is_as_near_the_chip, worst


def with_build_verdict(manifest: Manifest, program: Program, samples: StoredSamples | None) -> Manifest:
    """The manifest of a new bundle, with what its own check and its task have found.

    The check was on these `samples`, or with none on the calibration's.
    """
    judgement = manifest.judgement.to(Judgement)
    faults = []
    if judgement.is_a_fault:
        samples = samples or _calibration_samples(manifest, program)
        faults.append(StoredFault(judgement=manifest.judgement, samples=samples))
    return manifest.changed(
        judgement=StoredJudgement.of(judgement.bounded_by(program.findings)),
        faults=tuple(faults),
        findings=tuple(StoredJudgement.of(finding) for finding in program.findings),
    )


def within_findings(manifest: Manifest) -> Manifest:
    """After `compile` has given a verdict of its own, which knows nothing of how items are read."""
    findings = [finding.to(Judgement) for finding in manifest.findings if finding.verdict != "good"]
    if not findings:
        return manifest
    bounded = manifest.judgement.to(Judgement).bounded_by(findings)
    return manifest.changed(judgement=StoredJudgement.of(bounded))


def samples_of_verify(bundle: Bundle, options: VerifyOptions, count: int) -> StoredSamples | None:
    """What `verify` has run, or None for a made-up sample."""
    given = options.input or options.text or options.labels
    if given:
        return _samples_in([given], count)
    if task_of(bundle).takes.has_built_in_items:
        return StoredSamples(name=BUILT_IN_TEXT, identity=BUILT_IN_TEXT, count=count)
    calibration = calibration_still_there(bundle)
    if calibration:
        return _samples_in(calibration, count)
    return None


def after_check(manifest: Manifest, check: Judgement, samples: StoredSamples | None) -> tuple[Manifest, Judgement]:
    """The manifest once `verify` has made this check, and what to tell the user who asked for it."""
    findings = [finding.to(Judgement) for finding in manifest.findings]
    open_faults = [fault for fault in _faults(manifest) if not _settles(check, samples, fault)]
    own = check.bounded_by(findings)

    standing = own
    told = own
    for fault in open_faults:
        standing = worst([standing, fault.judgement.to(Judgement)])
        told = worst([told, _as_earlier(fault)])
    # A check that proved nothing takes nothing away from one that did.
    if standing.verdict == "unchecked" and manifest.judgement.verdict == "good":
        standing = manifest.judgement.to(Judgement)

    if check.is_a_fault:
        open_faults.append(StoredFault(judgement=StoredJudgement.of(check), samples=samples))
    return manifest.changed(judgement=StoredJudgement.of(standing), faults=tuple(open_faults)), told


def _faults(manifest: Manifest) -> list[StoredFault]:
    """Those on record, and the verdict if it is another: one of `compile`'s, or of a release that kept no samples."""
    faults = list(manifest.faults)
    recorded = [fault.judgement for fault in faults]
    recorded += manifest.findings
    is_recorded = any(judgement.reason == manifest.judgement.reason for judgement in recorded)
    if manifest.judgement.to(Judgement).is_a_fault and not is_recorded:
        faults.append(StoredFault(judgement=manifest.judgement))
    return faults


def _settles(check: Judgement, samples: StoredSamples | None, fault: StoredFault) -> bool:
    """Whether the check would have shown the fault, so that its own verdict takes the fault's place."""
    if check.verdict == "unchecked" or not is_as_near_the_chip(check.ran_on, fault.judgement.ran_on):
        return False
    if fault.samples is None:  # Any real samples can stand for a made-up one.
        return check.verdict == "good" or check.reason == fault.judgement.reason
    return samples is not None and samples.identity == fault.samples.identity and samples.count >= fault.samples.count


def _as_earlier(fault: StoredFault) -> Judgement:
    judgement = fault.judgement.to(Judgement)
    reason = f"An earlier check stands: {judgement.reason}"
    if fault.samples:
        reason += f" It stands until all of {fault.samples.name} passes, or the bundle is built again."
    return replace(judgement, reason=reason)


def _calibration_samples(manifest: Manifest, program: Program) -> StoredSamples | None:
    if program.recipe.calibration:
        return _samples_in(program.recipe.calibration, manifest.calibration.samples)
    if manifest.calibration.samples:  # `verify` has other built-in text than this, so only a new build clears it.
        name = "the built-in calibration text"
        return StoredSamples(name=name, identity=name, count=manifest.calibration.samples)
    return None


def _samples_in(places: Sequence[PathLike], count: int) -> StoredSamples:
    """Files or folders, known by their content, so that they may move and cannot be swapped."""
    paths = [Path(place).expanduser() for place in places]
    digests = []
    for path in paths:
        with explain_os_errors(path):
            files = [path]
            if path.is_dir():
                files = files_under(path)
            for file in files:
                if file.is_file():
                    digests.append(sha256(file))
    if not digests:  # What came through a pipe is gone, and nothing can be known to be the same.
        digests.append(uuid.uuid4().hex)
    content = hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()
    return StoredSamples(name=", ".join(path.name for path in paths), identity=content, count=count)
