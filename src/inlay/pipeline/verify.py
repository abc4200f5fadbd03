"""`inlay verify`: hold a bundle to the float model that it came from."""

import dataclasses
from typing import Any

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Verification
from inlay.bundle.turns import turn_to_read
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.pipeline.anonymous import has_local_paths, without_local_paths
from inlay.pipeline.evidence import after_check, samples_of_verify
from inlay.pipeline.recipes import TorchModule
from inlay.results import On, StateUse, VerifyResult
from inlay.tasklib.recipes import flag_name
from inlay.tasklib.registry import task_of
from inlay.tasklib.scores import VerifyOptions, check_state_option
from inlay.tasklib.tools import TaskTools


def verify(
    bundle: PathLike,
    *,
    text: PathLike | None = None,
    tokens: int | None = None,
    input: PathLike | None = None,
    labels: PathLike | None = None,
    reference: PathLike | TorchModule | None = None,
    on: On = "auto",
    max_kl: float | None = None,
    min_sqnr: float | None = None,
    example_inputs: Any = None,
    state: StateUse | None = None,
) -> VerifyResult:
    """Compare a bundle's results with the float model's, and record the verdict in the bundle.

    Args:
        bundle: A folder that `build` wrote.
        text: A file of text for a language model to predict, or the true transcripts of the recordings.
        tokens: How many tokens of that text to score.
        input: Samples for any other model: photos, texts, recordings or arrays. By default they are the calibration's.
        labels: The true labels of those photos: a folder for each class, a CSV file, COCO's JSON, or a folder of YOLO's
            text files or of masks. The result's `labelled` then has the top-1, mAP or mIoU.
        reference: The float model, if it is not the one that the bundle names.
        on: Where to run. "auto" takes the bundle's hardware if it is here, and else the reference CPU.
        max_kl: The result has not `passed` if a language model's KL is above this.
        min_sqnr: The result has not `passed` if an output's SQNR is below this.
        example_inputs: The inputs with which a `reference` that is an `nn.Module` is exported.
        state: Whether a model's own state is carried from sample to sample, as it is by default, or cleared.

    Returns:
        The result, whose fields are the keys of `inlay verify --json`.
    """
    with turn_to_read(Bundle.open(bundle).folder):
        stored = Bundle.open(bundle)  # No other command can change it from here on.
        check_state_option(stored, state)
        with as_file(reference, example_inputs) as source:
            return _verify(stored, on, VerifyOptions(source, input, text, tokens, max_kl, min_sqnr, state, labels))


def _verify(bundle: Bundle, on: On, options: VerifyOptions) -> VerifyResult:
    loader = loader_for(bundle)
    tools = task_of(bundle).tools()
    place = loader.choose_place(on)
    _refuse_options_of_others(bundle, tools, options)
    options.check_limits()
    score = tools.score(loader, place, options)

    check = dataclasses.replace(score.judgement, ran_on=place, measured_on=None)
    samples = None
    if check.is_a_fault or bundle.manifest.faults:  # Only then is it worth reading them all again.
        samples = samples_of_verify(bundle, options, score.count)
    manifest, told = after_check(bundle.manifest, check, samples)

    ran = loader.describe(place)
    files = tuple(score.files)
    record = Verification(ran_on=place, ran=ran, files=files, reference=score.references[0], **score.recorded)
    warnings = list(dict.fromkeys(score.warnings))
    try:
        bundle.save(_with_record(manifest, record))
    except InputError as error:
        warnings.append(f"The result is not recorded in the bundle: {error.cause}")

    return VerifyResult(
        ran_on=place,
        ran=ran,
        files=files,
        reference=", ".join(dict.fromkeys(origin.name for origin in score.references)),
        passed=score.passed,
        warnings=tuple(warnings),
        verdict=told.verdict,
        verdict_reason=told.reason,
        details=score.details,
    )


def _refuse_options_of_others(bundle: Bundle, tools: TaskTools, options: VerifyOptions) -> None:
    for name, value in vars(options).items():
        if value is None or name == "reference" or name in tools.verify_options:
            continue
        taken = ", ".join(flag_name(option) for option in tools.verify_options)
        raise InputError(
            f"{bundle.folder} holds {task_of(bundle).subject}, which is not verified with {flag_name(name)}.",
            f"leave it out; it takes {taken}",
        )


def _with_record(manifest: Manifest, record: Verification) -> Manifest:
    """The manifest keeps the latest verification in each place."""
    others = [earlier for earlier in manifest.verified if earlier.ran_on != record.ran_on]
    manifest = manifest.changed(verified=(*others, record))
    # An export stays free of this machine's paths. One that a release wrote with its paths keeps them.
    if manifest.is_an_export and not has_local_paths(manifest):
        return without_local_paths(manifest)
    return manifest
