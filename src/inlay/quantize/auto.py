"""Choose 8 bits, 16 bits, fp16 or a mixture: of those that are accurate enough, the one estimated to be fastest."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, get_args

import onnx_ir as ir

from inlay import progress
from inlay.graph.cpu import CpuModel
from inlay.graph.operators import MOVES_DATA
from inlay.graph.values import name_of, operand, origin
from inlay.load.samples.dataset import Sample
from inlay.measures import Measure, Tally
from inlay.place.plan import Plan
from inlay.place.verdicts import decide
from inlay.quantize.compare import Scorer
from inlay.quantize.mixed import RANKING_SAMPLES, narrowest_mixture
from inlay.quantize.policy import EITHER_WIDTH
from inlay.results import Precision

DEFAULT_GOAL_DB = 30.0
# Where nothing meets the goal, a candidate that is this close to the best counts as equally good.
_SLACK_DB = 1.0
# Each candidate runs on as many samples as these multiply-adds allow, within these counts.
_MULTIPLY_ADDS = 5e10
_SAMPLE_COUNTS = range(4, 33)
# Most items are easy, so a task's loss varies more among them, and needs more samples.
_MULTIPLY_ADDS_FOR_A_TASK = 1e11
_SAMPLE_COUNTS_FOR_A_TASK = range(8, 33)
# Where fp16 has so many times the integers' cycles on a model's first graph, it is not estimated on the others.
# It falls further behind on longer inputs: in text encoders, from 1.25 times at 32 tokens to about twice at 512.
_FP16_FAR_SLOWER = 1.15
_LEAST_LOSS = 1e-20
# The narrowest comes first.
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)

_Options = Mapping[ir.Node, Sequence[Precision]]


class Evaluator(Protocol):
    """What the choice needs of a back end."""

    def on_cpu(self, plan: Plan) -> CpuModel:
        """The whole planned graph, computing as the chip would."""

    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        """The estimate for each model, summed over its graphs, if the compiler has one."""


@dataclass
class _Candidate:
    """A plan at one precision, or at a mixture of two."""

    precisions: tuple[Precision, ...]
    plan: Plan
    # This is the task's loss, or else the worst output's ratio of noise to signal.
    noise: float

    @property
    def decibels(self) -> float:
        return -10 * math.log10(self.noise)


def choose_widths(plans: Sequence[Plan], evaluator: Evaluator, goal_db: float | None) -> list[str]:
    """Set each plan's widths, and return warnings. A model's graphs get the same widths: its first shows which are
    accurate enough, and all of them which are fastest.

    With no `goal_db`, a task that has a measure of its own is searched by that.
    """
    options = {plan: _options(plan) for plan in plans}
    warnings = []
    for plan in plans:
        first, *others = [other for other in plans if other.component.source == plan.component.source]
        if first is not plan:
            plan.widths = _widths_like(first, options[plan])
            continue
        if not options[plan] or not plan.component.samples:
            continue

        if goal_db is None:
            measure = plan.component.measure
            wanted_db = DEFAULT_GOAL_DB
        else:
            measure = None
            wanted_db = goal_db
        if measure:
            allowed_noise = measure.allowed_loss
        else:
            allowed_noise = 10 ** (-wanted_db / 10)

        candidates = _Search(plan, options[plan], evaluator, measure).candidates(allowed_noise)
        best = _fastest(_accurate_enough(candidates, allowed_noise), others, options, evaluator)
        plan.widths = best.plan.widths
        # A task's own verdict reports a shortfall in its measure.
        if best.noise > allowed_noise and not measure:
            warnings.append(_shortfall_warning(plan, candidates, wanted_db))
    return warnings


def _shortfall_warning(plan: Plan, candidates: Sequence[_Candidate], wanted_db: float) -> str:
    tried = []
    for candidate in candidates:
        precisions = "+".join(candidate.precisions)
        tried.append(f"{candidate.decibels:.1f} dB at {precisions}")
    return (
        f"{plan.component.name} falls short of the {wanted_db:g} dB wanted: it has {', '.join(tried)}. "
        "`inlay verify` names the layers, and a recipe can keep them on the CPU."
    )


def _options(plan: Plan) -> _Options:
    """The precisions at which the NPU takes each node that is left to the build, the narrowest first."""
    options = {}
    for node, decision in plan.decisions.items():
        if not decision.precisions or plan.requests(node) != EITHER_WIDTH:
            continue
        precisions = list(decision.precisions)
        for precision in decide(node, plan.rules, ["fp16"], plan.refusals).precisions:
            if precision not in precisions:
                precisions.append(precision)
        options[node] = precisions
    return options


def _widths_like(first: Plan, options: _Options) -> dict[str, Precision]:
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


def _accurate_enough(candidates: Sequence[_Candidate], allowed_noise: float) -> list[_Candidate]:
    """The candidates that meet the goal, or else those that come close to the best."""
    enough = [candidate for candidate in candidates if candidate.noise <= allowed_noise]
    if enough:
        return enough
    best_db = max(candidate.decibels for candidate in candidates)
    return [candidate for candidate in candidates if candidate.decibels >= best_db - _SLACK_DB]


def _fastest(
    candidates: Sequence[_Candidate], others: Sequence[Plan], options: Mapping[Plan, _Options], evaluator: Evaluator
) -> _Candidate:
    """The candidate with the fewest estimated cycles, or the narrowest if there is no estimate.

    The cycles of the model's other graphs count too, as widths that suit a short input can slow a long one.
    """
    if len(candidates) == 1:
        return candidates[0]
    cycles = evaluator.cycles([[candidate.plan] for candidate in candidates])
    if not cycles:
        return candidates[0]

    # Each estimate is a compilation, and the other graphs are mostly the larger ones.
    if candidates[-1].precisions == ("fp16",) and cycles[-1] > _FP16_FAR_SLOWER * cycles[-2]:
        candidates = candidates[:-1]
        cycles = cycles[:-1]

    if others and len(candidates) > 1:
        models = []
        for candidate in candidates:
            models.append([replace(other, widths=_widths_like(candidate.plan, options[other])) for other in others])
        for index, other_cycles in enumerate(evaluator.cycles(models) or ()):
            cycles[index] += other_cycles
    return candidates[cycles.index(min(cycles))]


def _at_least(wanted: Precision, options: Sequence[Precision]) -> Precision:
    """The first of the options that is as wide as `wanted`, or else the last."""
    for option in options:
        if _PRECISIONS.index(option) >= _PRECISIONS.index(wanted):
            return option
    return options[-1]


class _Search:
    """Runs one graph at several widths, and measures the noise of each."""

    def __init__(self, plan: Plan, options: _Options, evaluator: Evaluator, measure: Measure | None) -> None:
        samples = plan.component.samples
        assert samples is not None
        self._plan = plan
        self._options = options
        self._evaluator = evaluator
        self._measure = measure
        if measure:
            self._samples = plan.affordable_samples(samples, _MULTIPLY_ADDS_FOR_A_TASK, _SAMPLE_COUNTS_FOR_A_TASK)
        else:
            self._samples = plan.affordable_samples(samples, _MULTIPLY_ADDS, _SAMPLE_COUNTS)
        self._float_outputs = self._outputs(CpuModel(plan.component.model.clone()), len(self._samples))
        self._outputs_by_widths: dict[tuple[Precision, ...], list[Sample]] = {}

    def candidates(self, allowed_noise: float) -> list[_Candidate]:
        """From the narrowest: each precision throughout, and a mixture of the two between which the goal lies."""
        found: list[_Candidate] = []
        with progress.step("try each precision", len(_PRECISIONS)) as advance:
            for precision in _PRECISIONS:
                plan = self._planned(precision, precision)
                is_new = all(plan.widths != earlier.plan.widths for earlier in found)
                if is_new:
                    found.append(_Candidate((precision,), plan, self._noise(plan, self._float_outputs)))
                advance(1)

        first_enough = 0
        for index, candidate in enumerate(found):
            if candidate.noise <= allowed_noise:
                first_enough = index
                break
        if first_enough > 0:
            mixture = self._mixture(found[first_enough - 1], found[first_enough], allowed_noise)
            if mixture:
                found.insert(first_enough, mixture)
        return found

    def _mixture(self, narrow: _Candidate, wide: _Candidate, allowed_noise: float) -> _Candidate | None:
        wide_outputs = self._run(wide.plan, RANKING_SAMPLES)

        def planned(narrowed: Collection[ir.Node]) -> Plan:
            return self._planned(narrow.precisions[0], wide.precisions[0], narrowed)

        def added_noise(narrowed: Collection[ir.Node]) -> float:
            return self._noise(planned(narrowed), wide_outputs)

        def is_enough(narrowed: Collection[ir.Node]) -> bool:
            return self._noise(planned(narrowed), self._float_outputs) <= allowed_noise

        # A node that only moves data follows the node before it, so it is no choice of its own.
        choices = []
        for node in self._options:
            if node.op_type not in MOVES_DATA or operand(node).producer() is None:
                choices.append(node)
        narrowed = narrowest_mixture(choices, added_noise, is_enough, allowed_noise - wide.noise)
        if not narrowed:
            return None
        plan = planned(narrowed)
        return _Candidate(narrow.precisions + wide.precisions, plan, self._noise(plan, self._float_outputs))

    def _planned(self, narrow: Precision, wide: Precision, narrowed: Collection[ir.Node] = ()) -> Plan:
        """Each node gets the precision that is nearest to the one asked, of those that it can have."""
        widths: dict[str, Precision] = {}
        for node, options in self._options.items():
            if node in narrowed:
                wanted = narrow
            else:
                wanted = wide
            if narrow != wide and node.op_type in MOVES_DATA:
                # Moving data changes no width.
                producer = operand(node).producer()
                if producer:
                    wanted = widths.get(name_of(producer), wanted)
            widths[name_of(node)] = _at_least(wanted, options)
        return replace(self._plan, widths=widths)

    def _noise(self, plan: Plan, expected: Sequence[Sample]) -> float:
        ours = self._run(plan, len(expected))
        if self._measure:
            tally = Tally(self._measure)
            for sample, our_outputs, expected_outputs in zip(self._samples, ours, expected, strict=False):
                tally.add(sample, our_outputs, expected_outputs)
            return max(self._measure.loss(tally.outcomes()), _LEAST_LOSS)
        scores = Scorer(plan.component).add_all(self._samples, ours, expected).scores()
        worst_db = min(score.sqnr_db for score in scores)
        return float(10 ** (-worst_db / 10))

    def _run(self, plan: Plan, count: int) -> list[Sample]:
        """The plan's outputs for the first samples. Those of a full run are kept, as it may be asked for again."""
        widths = tuple(plan.widths.values())
        outputs = self._outputs_by_widths.get(widths, [])
        if len(outputs) < min(count, len(self._samples)):
            outputs = self._outputs(self._evaluator.on_cpu(plan), count)
            if count > RANKING_SAMPLES:
                self._outputs_by_widths[widths] = outputs
        return outputs[:count]

    def _outputs(self, model: CpuModel, count: int) -> list[Sample]:
        outputs = []
        for sample in self._samples[:count]:
            results = model.run(sample)
            outputs.append({spec.name: spec.shaped(results[spec.name]) for spec in self._plan.component.outputs})
        return outputs
