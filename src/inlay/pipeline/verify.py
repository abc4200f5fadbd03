"""`inlay verify`: hold a bundle to the float model that it came from."""

from dataclasses import replace
from typing import Any

from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import StoredJudgement
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.pipeline.local_paths import anonymous_record, with_local_paths
from inlay.pipeline.recipes import TorchModule
from inlay.results import NetworkVerifyResult, On, StateUse, VerifyResult
from inlay.tasks.registry import task_of
from inlay.tasks.tools import VerifyOptions, check_state_option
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
    stored = Bundle.open(bundle)
    check_state_option(stored, state)
    opened = with_local_paths(stored)
    loader = loader_for(opened)
    tools = task_of(opened).tools()
    with as_file(reference, example_inputs) as source:
        options = VerifyOptions(text, tokens, input, source, max_kl, min_sqnr, state)
        verified = tools.verify(loader, loader.choose_place(on), options)
    result: VerifyResult | NetworkVerifyResult = verified[0]
    earlier = opened.manifest.judgement.to(Judgement)
    standing = Judgement(result.verdict, result.verdict_reason, result.ran_on, *tools.accuracy(result))
    standing = standing.bounded_by(finding.to(Judgement) for finding in opened.manifest.findings).after(earlier)
    reason = f"An earlier check stands: {earlier.reason}" if standing is earlier else standing.reason
    result = replace(result, verdict=standing.verdict, verdict_reason=reason)
    # A check that proved nothing takes nothing away from one that did.
    is_news = standing is not earlier and (standing.verdict != "unchecked" or earlier.verdict == "unchecked")
    record = verified[1] if opened is stored else anonymous_record(verified[1])
    try:
        opened.record(record, StoredJudgement.of(standing) if is_news else opened.manifest.judgement)
    except InputError as error:
        return replace(result, warnings=(*result.warnings, f"The result is not recorded in the bundle: {error.cause}"))
    return result
