"""Run one graph at several widths, and hold each to the user's model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from inlay import progress
from inlay.load.samples.dataset import Sample
from inlay.measures import Tally
from inlay.place.plan import ON_THE_CPU, Plan
from inlay.quantize.compare import Scorer
from inlay.quantize.evaluator import Evaluator
from inlay.quantize.judge import SQNR, judge
from inlay.quantize.originals import OriginalOutputs

# Most items are easy, so a task's loss varies more among them than decibels do, and needs more samples.
_LEAST_FOR_A_TASK = 8
_LEAST_LOSS = 1e-20


@dataclass(frozen=True)
class WidthTrial:
    plan: Plan
    outputs: Sequence[Sample]
    # This is the task's loss, or else the worst output's ratio of noise to signal.
    loss: float
    # This is the value of the metric that the verdict gives.
    value: float
    is_enough: bool

    @property
    def decibels(self) -> float:
        return -10 * math.log10(self.loss)


class Trials:
    """A plan is enough if its verdict would be good, and its loss so small that this should hold for other items too.

    With a `goal_db` of the user's, only that counts.
    """

    def __init__(self, plan: Plan, evaluator: Evaluator, originals: OriginalOutputs, goal_db: float | None) -> None:
        component = plan.component
        assert component.samples is not None
        self._component = component
        self.evaluator = evaluator
        self._needs_a_good_verdict = goal_db is None

        self.measure = None
        if goal_db is None:
            self.measure = component.measure
        most_multiply_adds, counts = ON_THE_CPU
        if self.measure:
            counts = range(_LEAST_FOR_A_TASK, counts.stop)
        self.samples = plan.affordable_samples(component.samples, most_multiply_adds, counts)
        with progress.step("run the reference"):
            self._expected = originals.of(component, self.samples)

        # Where the float model finds nothing, as a detector may, only its decibels tell anything.
        tally = self._tally(self.samples, self._expected, self._expected)
        if tally and tally.measure.value(tally.outcomes()) is None:
            self.measure = None

        self.goal_db = evaluator.goal_db if goal_db is None else goal_db
        if self.measure:
            self.metric = self.measure.metric
            self.allowed_loss = self.measure.loss_to_spend(len(self.samples))
        else:
            self.metric = SQNR
            self.allowed_loss = 10 ** (-self.goal_db / 10)

    def run(self, plan: Plan) -> WidthTrial:
        outputs = self.evaluator.outputs(plan, self.samples)
        scores = Scorer(self._component).add_all(self.samples, outputs, self._expected).scores()
        tally = self._tally(self.samples, outputs, self._expected)
        value = min(score.sqnr_db for score in scores)
        loss = 10 ** (-value / 10)
        if tally:
            outcomes = tally.outcomes()
            value = tally.measure.value(outcomes) or 0
            loss = max(tally.measure.loss(outcomes), _LEAST_LOSS)

        is_enough = loss <= self.allowed_loss
        if not tally and self._needs_a_good_verdict:
            # No width brings a bundle closer to a quantized source than that source's own noise.
            is_enough = all(score.sqnr_db >= self.goal_db or score.own_noise_db is not None for score in scores)
        if is_enough and tally:
            is_enough = not tally.measure.is_luck(tally.ours, tally.expected)
        if is_enough and self._needs_a_good_verdict:
            assert self._component.survey is not None
            is_enough = not judge(scores, "cpu", len(outputs), self._component.survey, "", tally).is_a_fault
        return WidthTrial(plan, outputs, loss, value, is_enough)

    def most_telling(self, trial: WidthTrial, count: int) -> list[int]:
        """The numbers of the samples on which the trial lost most, or of the first ones if state links them."""
        numbers = list(range(len(self.samples)))
        if self._component.state:
            return numbers[:count]
        losses = []
        for sample, outputs, expected in zip(self.samples, trial.outputs, self._expected, strict=True):
            losses.append(self.loss([sample], [outputs], [expected]))
        return sorted(numbers, key=lambda number: -losses[number])[:count]

    def loss(self, samples: Sequence[Sample], outputs: Sequence[Sample], expected: Sequence[Sample]) -> float:
        tally = self._tally(samples, outputs, expected)
        if tally:
            return tally.measure.loss(tally.outcomes())
        scores = Scorer(self._component).add_all(samples, outputs, expected).scores()
        return float(10 ** (-min(score.sqnr_db for score in scores) / 10))

    def _tally(self, samples: Sequence[Sample], outputs: Sequence[Sample], expected: Sequence[Sample]) -> Tally | None:
        if self.measure is None:
            return None
        tally = Tally(self.measure)
        for sample, our_outputs, expected_outputs in zip(samples, outputs, expected, strict=True):
            tally.add(sample, our_outputs, expected_outputs)
        return tally
