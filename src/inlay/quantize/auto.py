"""Choose 8 bits, 16 bits, fp16 or a mixture: of those that are accurate enough, the one estimated to be fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import onnx_ir as ir

from inlay import progress
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import MOVES_DATA
from inlay.graph.values import name_of, operand, origin
from inlay.place.plan import Plan
from inlay.quantize.equalization import with_gates_equalized
from inlay.quantize.evaluator import FAILED_TO_COMPILE, Evaluator, Options
from inlay.quantize.harm import harm_of_8_bits, harm_of_runs
from inlay.quantize.mixed import narrowest_mixture
from inlay.quantize.originals import OriginalOutputs
from inlay.quantize.trials import Trials, WidthTrial
from inlay.results import Precision, PrecisionTried
from inlay.rewrite.gated_pairs import ONLY_FOR_8_BITS

# Where fp16 has so many times the integers' cycles on a model's first graph, it is not estimated on the others.
# It falls further behind on longer inputs: in text encoders, from 1.25 times at 32 tokens to about twice at 512.
_FP16_FAR_SLOWER = 1.15
# A mixture pays for its conversions, so none is sought unless the narrower precision has at most this share of the
# wider one's cycles.
_WORTH_MIXING = 0.92
# A loss that is at most so many times the allowed one has just missed it.
_NEAR_MISS = 2
# The narrowest comes first.
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)


@dataclass
class Choice:
    """What was chosen among, for each of the models."""

    candidates: list[PrecisionTried] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Tried:
    """A plan at one precision, or at a mixture of two."""

    precisions: tuple[Precision, ...]
    trial: WidthTrial
    cycles: int | None
    has_gates_equalized: bool = False

    @property
    def name(self) -> str:
        name = "+".join(self.precisions)
        if self.has_gates_equalized:
            name += " with gates equalized"
        return name


def choose_widths(
    plans: Sequence[Plan],
    evaluator: Evaluator,
    originals: OriginalOutputs,
    goal_db: float | None,
    calibrate: Callable[[Sequence[Plan]], None],
) -> Choice:
    """Set each plan's widths. A model's graphs get the same widths: its first shows which are accurate enough, and all
    of them which are fastest.

    With no `goal_db`, a task that has a measure of its own is searched by that. `calibrate` does for another form of a
    graph all that has been done for the plans.
    """
    options = {plan: evaluator.options(plan) for plan in plans}
    choice = Choice()
    for plan in plans:
        first, *others = [other for other in plans if other.component.is_same_model_as(plan.component)]
        if first is not plan:
            plan.widths = _widths_like(first, options[plan])
            continue
        if not options[plan] or not plan.component.samples:
            continue

        trials = Trials(plan, evaluator, originals, goal_db)
        tried = _try_each(plan, options[plan], trials)
        if not others:
            tried += _try_with_gates_equalized(plan, tried, trials, calibrate)
        best = _fastest(_accurate_enough(tried, evaluator.slack_db), others, options, evaluator)
        plan.become(best.trial.plan)
        choice.candidates += [_reported(candidate, trials, is_chosen=candidate is best) for candidate in tried]
        # A task's own verdict reports a shortfall in its measure.
        if best.trial.loss > trials.allowed_loss and not best.trial.is_enough and not trials.measure:
            choice.warnings.append(_shortfall_warning(plan, tried, trials.goal_db))
    return choice


def _try_each(plan: Plan, options: Options, trials: Trials) -> list[_Tried]:
    """From the narrowest: each precision throughout, and a mixture of the two between which the goal lies."""
    found: dict[Precision, WidthTrial] = {}
    with progress.step("try each precision", len(_PRECISIONS)) as advance:
        for precision in _PRECISIONS:
            planned = _planned(plan, options, precision, precision, ())
            if all(planned.widths != earlier.plan.widths for earlier in found.values()):
                found[precision] = trials.run(planned)
            advance(1)
    found["w8a8"] = _unclipped_if_needed(found["w8a8"], trials)
    estimates = _estimates(list(found.values()), trials.evaluator)
    tried = []
    for (precision, trial), cycles in zip(found.items(), estimates, strict=True):
        tried.append(_Tried((precision,), trial, cycles))

    enough = [index for index, candidate in enumerate(tried) if candidate.trial.is_enough]
    if enough and enough[0] > 0:
        mixture = _mixture(tried[enough[0] - 1], tried[enough[0]], options, trials)
        if mixture:
            tried.insert(enough[0], mixture)
    return tried


def _unclipped_if_needed(clipped: WidthTrial, trials: Trials) -> WidthTrial:
    """Clipped ranges are better as a rule, but where they just miss the goal, the whole ranges may meet it."""
    if clipped.is_enough or clipped.loss > _NEAR_MISS * trials.allowed_loss:
        return clipped
    unclipped = trials.run(replace(clipped.plan, clipped_ranges={}))
    if unclipped.is_enough:
        return unclipped
    return clipped


def _try_with_gates_equalized(
    plan: Plan, tried: Sequence[_Tried], trials: Trials, calibrate: Callable[[Sequence[Plan]], None]
) -> list[_Tried]:
    """Where 8 bits lose too much, a layer more at each harmful gate may cost fewer cycles than 16 bits there."""
    by_precisions = {candidate.precisions: candidate for candidate in tried}
    wide = by_precisions.get(("w8a16",))
    if wide is None or not wide.trial.is_enough or tried[0].trial.is_enough:
        return []
    equalized = with_gates_equalized(plan)
    if equalized is None:
        return []
    calibrate([equalized])
    options = trials.evaluator.options(equalized)
    trial = trials.run(_planned(equalized, options, "w8a8", "w8a8", ()))
    (cycles,) = _estimates([trial], trials.evaluator)
    narrow = _Tried(("w8a8",), trial, cycles, has_gates_equalized=True)

    plain_mixture = by_precisions.get(("w8a8", "w8a16"))
    is_beaten = plain_mixture and plain_mixture.cycles and cycles and plain_mixture.cycles < cycles
    if trial.is_enough or is_beaten:
        return [narrow]
    mixture = _mixture(narrow, wide, options, trials)
    if mixture is None:
        return [narrow]
    return [narrow, mixture]


def _is_worth_mixing(narrow: _Tried, rival: _Tried) -> bool:
    """With no estimate, fewer bits are taken to be much faster."""
    if narrow.cycles is None or rival.cycles is None:
        return True
    return narrow.cycles <= _WORTH_MIXING * rival.cycles


def _estimates(found: Sequence[WidthTrial], evaluator: Evaluator) -> Sequence[int | None]:
    return evaluator.cycles([[trial.plan] for trial in found]) or [None] * len(found)


def _mixture(narrow: _Tried, wide: _Tried, options: Options, trials: Trials) -> _Tried | None:
    if not _is_worth_mixing(narrow, wide):
        return None
    planned = functools.partial(_planned, narrow.trial.plan, options, narrow.precisions[0], wide.precisions[0])

    def widened(nodes: Collection[ir.Node]) -> Plan:
        return planned({node for node in options if node not in nodes})

    # No error in the float graph would pass through an opaque node, whose results are given.
    if narrow.precisions == ("w8a8",) and not opaque_results(narrow.trial.plan.graph):
        harms = harm_of_8_bits(narrow.trial.plan, trials, narrow.trial)
    else:
        harms = harm_of_runs(list(options), planned, trials, narrow.trial, wide.trial)
    trial = narrowest_mixture(harms, widened, trials, narrow.trial, wide.trial)
    if trial is None:
        return None
    (cycles,) = _estimates([trial], trials.evaluator)
    return _Tried(narrow.precisions + wide.precisions, trial, cycles, narrow.has_gates_equalized)


def _planned(plan: Plan, options: Options, narrow: Precision, wide: Precision, narrowed: Collection[ir.Node]) -> Plan:
    """Each node gets the precision that is nearest to the one asked, of those that it can have."""
    widths: dict[str, Precision] = {}
    for node, precisions in options.items():
        if node in narrowed or node.meta.get(ONLY_FOR_8_BITS):
            wanted = narrow
        else:
            wanted = wide
        if narrow != wide and node.op_type in MOVES_DATA:
            # Moving data changes no width.
            producer = operand(node).producer()
            if producer:
                wanted = widths.get(name_of(producer), wanted)
        widths[name_of(node)] = _at_least(wanted, precisions)
    return replace(plan, widths=widths)


def _at_least(wanted: Precision, options: Sequence[Precision]) -> Precision:
    """The first of the options that is as wide as `wanted`, or else the last."""
    for option in options:
        if _PRECISIONS.index(option) >= _PRECISIONS.index(wanted):
            return option
    return options[-1]


def _widths_like(first: Plan, options: Options) -> dict[str, Precision]:
    """Give another graph's nodes the widths of their namesakes in the first, where their `options` allow it.

    A node that a rewrite made only at this graph's shapes has no namesake, and follows the user's node that it is from.
    """
    by_origin: dict[str, Precision] = {}
    for node in first.graph:
        width = first.widths.get(name_of(node))
        if width is not None:
            by_origin[origin(node)] = max(width, by_origin.get(origin(node), width), key=_PRECISIONS.index)

    widths = {}
    for node, precisions in options.items():
        width = first.widths.get(name_of(node), by_origin.get(origin(node)))
        if width is not None and width in precisions:
            widths[name_of(node)] = width
    return widths


def _accurate_enough(tried: Sequence[_Tried], slack_db: float) -> list[_Tried]:
    """The candidates that meet the goal, or else those that come close to the best."""
    enough = [candidate for candidate in tried if candidate.trial.is_enough]
    if enough:
        return enough
    best_db = max(candidate.trial.decibels for candidate in tried)
    return [candidate for candidate in tried if candidate.trial.decibels >= best_db - slack_db]


def _fastest(
    tried: Sequence[_Tried], others: Sequence[Plan], options: Mapping[Plan, Options], evaluator: Evaluator
) -> _Tried:
    """The candidate with the fewest estimated cycles, or the narrowest if there is no estimate.

    The cycles of the model's other graphs count too, as widths that suit a short input can slow a long one.
    """
    cycles = [candidate.cycles for candidate in tried if candidate.cycles is not None]
    if len(tried) == 1 or not cycles:
        return min(tried, key=lambda candidate: [_PRECISIONS.index(precision) for precision in candidate.precisions])

    # Each estimate is a compilation, and the other graphs are mostly the larger ones.
    if others and tried[-1].precisions == ("fp16",) and cycles[-1] > _FP16_FAR_SLOWER * cycles[-2]:
        tried = tried[:-1]
        cycles = cycles[:-1]

    if others and len(tried) > 1:
        models = []
        for candidate in tried:
            first = candidate.trial.plan
            models.append([replace(other, widths=_widths_like(first, options[other])) for other in others])
        for index, other_cycles in enumerate(evaluator.cycles(models) or ()):
            cycles[index] += other_cycles
    return tried[cycles.index(min(cycles))]


def _reported(candidate: _Tried, trials: Trials, *, is_chosen: bool) -> PrecisionTried:
    trial = candidate.trial
    cycles = candidate.cycles
    if cycles is not None and cycles >= FAILED_TO_COMPILE:
        cycles = None
    return PrecisionTried(
        graph=trial.plan.component.name,
        precision=candidate.name,
        metric=trials.metric,
        value=round(trial.value, 6),
        loss=float(f"{trial.loss:.3g}"),
        cycles=cycles,
        enough=trial.is_enough,
        chosen=is_chosen,
    )


def _shortfall_warning(plan: Plan, tried: Sequence[_Tried], wanted_db: float) -> str:
    levels = []
    for candidate in tried:
        levels.append(f"{candidate.trial.decibels:.1f} dB at {candidate.name}")
    return (
        f"{plan.component.name} falls short of the {wanted_db:g} dB wanted: it has {', '.join(levels)}. "
        "`inlay verify` names the layers where the error enters."
    )
