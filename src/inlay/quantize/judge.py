"""From the scores of a model's outputs to a verdict."""

from collections.abc import Sequence
from dataclasses import replace

from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.quantize.compare import differs_from_reference
from inlay.results import OutputScore, Place
from inlay.verdicts import Judgement, Verdict

# Below the first, a result is mostly noise. From the second up, labels and embeddings agree with float's.
WRONG_DB = 10.0
GOOD_DB = 20.0
SQNR = "SQNR in dB"
RANDOM = "The model draws random numbers, so no two runs agree. Turn its noise off, with --set if it has such an input."
_SHAPE_ADVICE = "Its size follows from values that the NPU rounds; a recipe can keep their nodes on the CPU."
_NOT_FINITE_DB = -150.0
_PLACES = {"device": "on the device", "emulator": "on the emulator", "cpu": "on the reference CPU"}


def judge(
    scores: Sequence[OutputScore], place: Place, samples: int, survey: Survey, advice: str, tally: Tally | None = None
) -> Judgement:
    """By the task's own measure if there is a `tally` of it, and else by decibels.

    `advice` is what to do about a poor result. Samples that prove nothing can still raise a doubt, if real.
    """
    broken = [score for score in scores if score.worst_sample_db < _NOT_FINITE_DB]
    if broken:
        fault = f"{named(broken[0])} is infinite or NaN {_PLACES[place]}, for sample {broken[0].worst_sample}"
        found = Judgement("wrong", f"{fault}. {advice}", place)
    elif tally:
        found = _by_measure(tally, place, advice)
    else:
        least = min(score.sqnr_db for score in scores)
        found = replace(_by_scores(scores, place, samples, advice), metric=SQNR, value=least)
    if not survey.flaw:
        return found
    if found.is_a_fault and not survey.is_made_up:
        return Judgement("doubtful", f"{survey.flaw}, and even so: {found.reason}", place)
    reason = f"{survey.flaw}, so nothing is proved. Give real samples to `inlay verify --input`."
    return Judgement("unchecked", reason, place)


def _fault(value: float, wrong_below: float) -> Verdict:
    """The verdict on a value that is known not to be good."""
    if value < wrong_below:
        return "wrong"
    return "doubtful"


def _by_measure(tally: Tally, place: Place, advice: str) -> Judgement:
    measure = tally.measure
    outcomes = tally.outcomes()
    value = measure.value(outcomes)
    without_ties = measure.value(outcomes, forgives_ties=True)
    if value is None or without_ties is None:
        reason = f"The float model finds nothing to compare in {len(outcomes):,} items. Verify on items where it does."
        return Judgement("unchecked", reason, place)
    where = _PLACES[place]
    found = f"The {measure.metric} with float is {measure.spelled(value)} {where}, over {len(outcomes):,} items"
    if without_ties != value:
        found += f", or {measure.spelled(without_ties)} but for near ties"
    if without_ties < measure.good:
        verdict = _fault(without_ties, measure.wrong)
        reason = f"{found}; {measure.spelled(measure.good)} would be good. {advice}"
    elif measure.loss(outcomes) > measure.doubtful_loss:
        verdict = "doubtful"
        reason = f"{found}, but the scores behind it are far from float's. {advice}"
    else:
        verdict = "good"
        reason = f"{found}."
    return Judgement(verdict, reason, place, measure.metric, round(value, 6))


def _by_scores(scores: Sequence[OutputScore], place: Place, samples: int, advice: str) -> Judgement:
    """Look for a fault in a typical sample, then in the worst sample, and then in the mean."""
    where = _PLACES[place]
    explained = [score for score in scores if score.own_noise_db is not None and _is_poor(score)]
    if explained:
        return _by_own_noise(explained, [score for score in scores if score not in explained], place, samples, advice)
    typical = min(scores, key=lambda score: score.median_sample_db)
    if typical.misshapen_samples:
        count = typical.misshapen_samples
        fault = f"{named(typical)} has another shape {where} than the original's, for {count} of {samples} samples"
        return Judgement(_fault(typical.median_sample_db, WRONG_DB), f"{fault}. {_SHAPE_ADVICE}", place)
    if typical.median_sample_db < WRONG_DB:
        fault = f"{named(typical)} has only {typical.median_sample_db:.1f} dB {where} for a typical sample"
        return Judgement("wrong", f"{fault}. {advice}", place)

    worst = min(scores, key=lambda score: score.worst_sample_db)
    if worst.worst_sample_db < WRONG_DB:
        fault = f"{named(worst)} has only {worst.worst_sample_db:.1f} dB {where} for sample {worst.worst_sample}"
        return Judgement("doubtful", f"{fault}. {advice}", place)

    least = min(scores, key=lambda score: score.sqnr_db)
    if least.sqnr_db < GOOD_DB:
        return Judgement("doubtful", f"{named(least)} has only {least.sqnr_db:.1f} dB {where}. {advice}", place)
    reason = f"Every output has {least.sqnr_db:.1f} dB or more {where}, over {samples:,} samples."
    return Judgement("good", reason, place)


def _is_poor(score: OutputScore) -> bool:
    return score.sqnr_db < GOOD_DB or score.worst_sample_db < WRONG_DB


def _by_own_noise(
    explained: Sequence[OutputScore], others: Sequence[OutputScore], place: Place, samples: int, advice: str
) -> Judgement:
    """The source's own rounding accounts for the errors of the `explained` outputs, so the others decide."""
    if others and (found := _by_scores(others, place, samples, advice)).is_a_fault:
        return found
    least = min(explained, key=lambda score: score.sqnr_db)
    reason = (
        f"The bundle is as close to its quantized source as that is to itself, over {samples:,} samples. "
        f"{named(least)} has {least.sqnr_db:.1f} dB {_PLACES[place]}, and {least.own_noise_db:.1f} dB in the source "
        "once its inputs move by half a step."
    )
    return Judgement("good", reason, place)


def judge_chip(
    emulated: Sequence[OutputScore], on_cpu: Sequence[OutputScore], close_db: float | None = None
) -> Judgement | None:
    """The chip's own fault, if its emulator differs from the reference CPU. Any sample can show one."""
    differing = []
    for ours, reference in zip(emulated, on_cpu, strict=True):
        if differs_from_reference(ours, reference, close_db):
            differing.append((ours, reference))
    if not differing:
        return None
    ours, reference = min(differing, key=lambda pair: pair[0].sqnr_db)
    return Judgement(
        _fault(ours.sqnr_db, WRONG_DB),
        f"{named(ours)} has {ours.sqnr_db:.1f} dB on the emulator, "
        f"and {reference.sqnr_db:.1f} dB on the reference CPU. "
        "`inlay verify --on emulator` names the layer, and a recipe can move it to fp16 or to the CPU.",
        "emulator",
    )


def named(score: OutputScore) -> str:
    output = f'"{score.name}" of {score.graph}'
    if score.part:
        return f'In {output}, the part from "{score.part}"'
    return output
