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
from inlay.graph.values import name_of, operand
from inlay.load.samples.dataset import Sample
from inlay.measures import Measure, Tally
from inlay.place.plan import Plan
from inlay.place.verdicts import decide
from inlay.quantize.compare import Scorer
from inlay.quantize.mixed import RANKING_SAMPLES, narrowest_mixture
from inlay.quantize.policy import EITHER_WIDTH
from inlay.results import Precision

DEFAULT_GOAL_DB = 30.0
# Where nothing meets the goal, so much less than the best is as good.
_SLACK_DB = 1.0
_AFFORDABLE = 5e10, range(4, 33)
_AFFORDABLE_FOR_A_TASK = 1e11, range(8, 33)  # Most items are easy, so a task's loss varies more among them.
_LEAST_LOSS = 1e-20
_PRECISIONS: tuple[Precision, ...] = get_args(Precision)  # from the narrowest


class Prover(Protocol):
    """What the choice needs of a back end."""

    def on_cpu(self, plan: Plan) -> CpuModel:
        """The whole planned graph, computing as the chip would."""

    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        """The estimate for each model, summed over its graphs, if the compiler has one."""


@dataclass
class _Candidate:
    precisions: tuple[Precision, ...]  # one, or the two of a mixture
    plan: Plan
    noise: float  # the task's loss, or else that of the worst output against its signal

    @property
    def decibels(self) -> float:
        return -10 * math.log10(self.noise)


def choose_widths(plans: Sequence[Plan], prover: Prover, goal_db: float | None) -> list[str]:
    """Set each plan's widths, and return warnings. A model's graphs get the same widths: its first shows which are
    accurate enough, and all of them which are fastest.

    With no `goal_db`, a task that has a measure of its own is searched by that.
    """
    warnings = []
    for plan in plans:
        first, *others = (other for other in plans if other.component.source == plan.component.source)
        if first is not plan:
            plan.widths = _widths_like(first, plan)
        elif (options := _options(plan)) and plan.component.samples:
            measure = plan.component.measure if goal_db is None else None
            wanted_db = DEFAULT_GOAL_DB if goal_db is None else goal_db
            allowed = measure.allowed_loss if measure else 10 ** (-wanted_db / 10)
            candidates = _Search(plan, options, prover, measure).candidates(allowed)
            best = _fastest(candidates, others, allowed, prover)
            plan.widths = best.plan.widths
            if best.noise > allowed and not measure:  # A task's verdict says what it needs to.
                tried = ", ".join(f"{each.decibels:.1f} dB at {'+'.join(each.precisions)}" for each in candidates)
                warnings.append(
                    f"{plan.component.name} falls short of the {wanted_db:g} dB wanted: it has {tried}. "
                    "`inlay verify` names the layers, and a recipe can keep them on the CPU."
                )
    return warnings


def _options(plan: Plan) -> dict[ir.Node, list[Precision]]:
    """The precisions at which the NPU takes each node that is left to the build."""
    found = {}
    for node, decision in plan.decisions.items():
        if decision.precisions and plan.requests(node) == EITHER_WIDTH:
            half = decide(node, plan.rules, ["fp16"], plan.refusals).precisions
            found[node] = list(dict.fromkeys((*decision.precisions, *half)))
    return found


def _widths_like(first: Plan, plan: Plan) -> dict[str, Precision]:
    """The widths of the first graph's nodes, for those of the same names in another that can have them."""
    options = _options(plan)
    chosen = {node: first.widths.get(name_of(node)) for node in options}
    return {name_of(node): width for node, width in chosen.items() if width in options[node]}


def _fastest(candidates: Sequence[_Candidate], others: Sequence[Plan], allowed: float, prover: Prover) -> _Candidate:
    """Of those that are accurate enough. Without an estimate it is the narrowest.

    The cycles of the model's other graphs count too, as widths that suit a short input can slow a long one.
    """
    best_db = max(each.decibels for each in candidates)
    enough = [each for each in candidates if each.noise <= allowed]
    enough = enough or [each for each in candidates if each.decibels >= best_db - _SLACK_DB]
    if len(enough) == 1:
        return enough[0]
    models = [[each.plan, *(replace(plan, widths=_widths_like(each.plan, plan)) for plan in others)] for each in enough]
    cycles = prover.cycles(models)
    return enough[cycles.index(min(cycles))] if cycles else enough[0]


class _Search:
    def __init__(
        self, plan: Plan, options: Mapping[ir.Node, Sequence[Precision]], prover: Prover, measure: Measure | None
    ) -> None:
        assert plan.component.samples is not None
        self._plan = plan
        self._options = options
        self._prover = prover
        self._measure = measure
        self._samples = plan.affordable_samples(
            plan.component.samples, *(_AFFORDABLE_FOR_A_TASK if measure else _AFFORDABLE)
        )
        self._exact = self._outputs(CpuModel(plan.component.model.clone()), len(self._samples))
        self._seen: dict[tuple[Precision, ...], list[Sample]] = {}

    def candidates(self, allowed: float) -> list[_Candidate]:
        """From the narrowest: each precision throughout, and a mixture of the two between which the goal lies."""
        found: list[_Candidate] = []
        with progress.step("try each precision", len(_PRECISIONS)) as advance:
            for precision in _PRECISIONS:
                plan = self._planned(precision, precision)
                if all(plan.widths != each.plan.widths for each in found):
                    found.append(_Candidate((precision,), plan, self._noise(plan, self._exact)))
                advance(1)
        index = next((index for index, each in enumerate(found) if each.noise <= allowed), 0)
        if index and (mixed := self._mixture(found[index - 1], found[index], allowed)):
            found.insert(index, mixed)
        return found

    def _mixture(self, narrow: _Candidate, wide: _Candidate, allowed: float) -> _Candidate | None:
        def planned(narrowed: Collection[ir.Node]) -> Plan:
            return self._planned(narrow.precisions[0], wide.precisions[0], narrowed)

        beside = self._run(wide.plan, RANKING_SAMPLES)
        found = narrowest_mixture(
            [node for node in self._options if node.op_type not in MOVES_DATA or operand(node).producer() is None],
            lambda nodes: self._noise(planned(nodes), beside),
            lambda nodes: self._noise(planned(nodes), self._exact) <= allowed,
            allowed - wide.noise,
        )
        plan = planned(found)
        return _Candidate(narrow.precisions + wide.precisions, plan, self._noise(plan, self._exact)) if found else None

    def _planned(self, narrow: Precision, wide: Precision, narrowed: Collection[ir.Node] = ()) -> Plan:
        """Each node gets the precision that is nearest to the one asked, of those that it can have."""
        widths: dict[str, Precision] = {}
        for node, options in self._options.items():
            maker = operand(node).producer() if node.op_type in MOVES_DATA else None
            follows = widths.get(name_of(maker)) if maker and narrow != wide else None  # Moving data changes no width.
            wanted = _PRECISIONS.index(follows or (narrow if node in narrowed else wide))
            widths[name_of(node)] = next((each for each in options if _PRECISIONS.index(each) >= wanted), options[-1])
        return replace(self._plan, widths=widths)

    def _noise(self, plan: Plan, expected: Sequence[Sample]) -> float:
        ours = self._run(plan, len(expected))
        if self._measure:
            tally = Tally(self._measure)
            for each in zip(self._samples, ours, expected, strict=False):
                tally.add(*each)
            return max(self._measure.loss(tally.outcomes()), _LEAST_LOSS)
        scores = Scorer(plan.component).add_all(self._samples, ours, expected).scores()
        return float(10 ** (-min(score.sqnr_db for score in scores) / 10))

    def _run(self, plan: Plan, count: int) -> list[Sample]:
        key = tuple(plan.widths.values())
        if len(outputs := self._seen.get(key, [])) < min(count, len(self._samples)):
            outputs = self._outputs(self._prover.on_cpu(plan), count)
            if count > RANKING_SAMPLES:
                self._seen[key] = outputs
        return outputs[:count]

    def _outputs(self, model: CpuModel, count: int) -> list[Sample]:
        runs = map(model.run, self._samples[:count])
        return [{spec.name: spec.shaped(run[spec.name]) for spec in self._plan.component.outputs} for run in runs]
