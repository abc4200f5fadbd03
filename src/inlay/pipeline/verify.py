"""`inlay verify`: hold a bundle to the float model that it came from."""

from dataclasses import replace
from typing import Any

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.bundle.turns import turn_to_read
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.pipeline.anonymous import without_local_paths
from inlay.pipeline.evidence import after_check, samples_of_verify
from inlay.pipeline.recipes import TorchModule
from inlay.results import NetworkVerifyResult, On, StateUse, VerifyResult
from inlay.tasklib.registry import task_of
from inlay.tasklib.tools import VerifyOptions, check_state_option
from inlay.verdicts import Judgement


def verify(
    bundle: PathLike,
    *,
    text: PathLike | None = None,
    tokens: int | None = None,
    input: PathLike | None = None,
    reference: PathLike | TorchModule | None = None,
    on: On = "auto",
    max_kl: float | None = None,
    min_sqnr: float | None = None,
    example_inputs: Any = None,
    state: StateUse | None = None,
) -> VerifyResult | NetworkVerifyResult:
    """Score a language model on a `text` file, or any other on `input` samples, and record it in the bundle.

    A model's own `state` is carried from sample to sample, unless it is "clear".
    """
    with turn_to_read(Bundle.open(bundle).folder):
        stored = Bundle.open(bundle)  # now that no other command can change it
        check_state_option(stored, state)
        with as_file(reference, example_inputs) as source:
            return _verify(stored, on, VerifyOptions(text, tokens, input, source, max_kl, min_sqnr, state))


def _verify(bundle: Bundle, on: On, options: VerifyOptions) -> VerifyResult | NetworkVerifyResult:
    loader = loader_for(bundle)
    tools = task_of(bundle).tools()
    verified = tools.verify(loader, loader.choose_place(on), options)
    result: VerifyResult | NetworkVerifyResult = verified[0]
    record = verified[1]

    check = Judgement(result.verdict, result.verdict_reason, result.ran_on, *tools.accuracy(result))
    samples = None
    if check.is_a_fault or bundle.manifest.faults:  # Only then is it worth reading them all again.
        samples = samples_of_verify(bundle, options, record)
    judged, told = after_check(bundle.manifest, check, samples)
    result = replace(result, verdict=told.verdict, verdict_reason=told.reason)
    others = [earlier for earlier in judged.verified if earlier.ran_on != record.ran_on]
    judged = judged.changed(verified=(*others, record))
    if judged.is_an_export:
        judged = without_local_paths(judged)
    try:
        bundle.save(judged)
    except InputError as error:
        return replace(result, warnings=(*result.warnings, f"The result is not recorded in the bundle: {error.cause}"))
    return result
