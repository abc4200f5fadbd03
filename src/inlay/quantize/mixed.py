"""Start at 8 bits, and raise the operators that cost the most accuracy to 16, until an SQNR holds."""

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import onnx_ir as ir

from inlay import progress
from inlay.graph.cpu import CpuModel
from inlay.graph.operators import MOVES_DATA, multiply_adds
from inlay.graph.values import dims, is_float, name_of, operand, results
from inlay.load.samples import Sample
from inlay.place.plan import Plan
from inlay.quantize.compare import scored
from inlay.quantize.policy import EITHER_WIDTH
from inlay.quantize.qdq import Scheme, write_qdq
from inlay.results import Precision

MOST_SPLITS = 24
# Where even 16 bits miss the goal, the weights are the cause, and 8-bit activations may cost this much more.
_SLACK_DB = 1.0
_RANKING_SAMPLES = 2
DEFAULT_GOAL_DB = 30.0
# The search holds this many samples, and the fewest of a large model's.
_SEARCH_SAMPLES = range(4, 33)
_SEARCH_MULTIPLY_ADDS = 5e10

Noise = Callable[[Collection[str]], float]  # at the worst output, against its signal, with these nodes at 8 bits


def choose_widths(plans: Sequence[Plan], scheme_of: Callable[[Plan], Scheme], goal_db: float | None) -> list[str]:
    """Set each plan's widths, and return warnings. A model's first graph decides for its others."""
    goal_db = DEFAULT_GOAL_DB if goal_db is None else goal_db
    warnings = []
    for plan in plans:
        first = next(other for other in plans if other.component.source == plan.component.source)
        free = [node for node, decision in plan.decisions.items() if decision.precisions == EITHER_WIDTH]
        if first is not plan or not free or plan.component.samples is None:
            plan.widths = first.widths
            continue
        with progress.step("choose 8 or 16 bits"):
            samples = plan.affordable_samples(plan.component.samples, _SEARCH_MULTIPLY_ADDS, _SEARCH_SAMPLES)
            plan.widths, reached = _search(plan, scheme_of, free, samples, goal_db)
        if reached < goal_db:
            warnings.append(
                f"{plan.component.name} reaches {reached:.1f} dB, short of the {goal_db:g} dB wanted, and more 16-bit "
                "activations would not help. `inlay verify` names the layers; a recipe can give them fp16."
            )
    return warnings


def _search(
    plan: Plan, scheme_of: Callable[[Plan], Scheme], free: Sequence[ir.Node], samples: Sequence[Sample], goal_db: float
) -> tuple[dict[str, Precision], float]:
    """A precision for each of the `free` nodes, and the SQNR that results."""
    model = plan.component.model

    def widths(narrow: Collection[str]) -> dict[str, Precision]:
        chosen: dict[str, Precision] = {}
        for node in free:
            maker = operand(node).producer() if node.op_type in MOVES_DATA else None
            follows = chosen.get(name_of(maker)) if maker else None  # Moving data changes no width.
            chosen[name_of(node)] = follows or ("w8a8" if node.name in narrow else "w8a16")
        return chosen

    def run(narrow: Collection[str], count: int | None = None) -> list[Sample]:
        quantized = model.clone()
        write_qdq(quantized, scheme_of(replace(plan, widths=widths(narrow))))
        return list(map(CpuModel(quantized).run, samples[:count]))

    exact = list(map(CpuModel(model.clone()).run, samples))
    everything = {name_of(node) for node in free}
    allowed = 10 ** (-goal_db / 10)
    if (at_8 := _noise(run(everything), exact)) <= allowed:
        return widths(everything), _decibels(at_8)
    wide = run(())
    floor = _noise(wide, exact)
    allowed = max(allowed, floor * 10 ** (_SLACK_DB / 10)) if floor > allowed else allowed
    units = [node for node in free if node.op_type not in MOVES_DATA or operand(node).producer() is None]
    groups = _rank(
        units, lambda narrow: _noise(run(narrow, _RANKING_SAMPLES), wide[:_RANKING_SAMPLES]), allowed - floor
    )
    # The groups' noises nearly add up, so the sum picks how many to keep at 8 bits, and a run has the last word.
    budget = allowed - floor
    while budget > (allowed - floor) / 64:
        narrow = set[str]()
        spent = 0.0
        for noise, group in groups:
            if spent + noise <= budget:
                narrow = narrow | set(map(name_of, group))
                spent = spent + noise
        if (reached := _noise(run(narrow), exact)) <= allowed:
            return widths(narrow), _decibels(reached)
        budget = min(budget, spent) / 2
    return widths(()), _decibels(floor)


def _rank(nodes: Sequence[ir.Node], noise: Noise, budget: float) -> list[tuple[float, Sequence[ir.Node]]]:
    """Runs of nodes with their noises, cheapest for the work that they save first. The noisiest run is split first."""
    waiting: list[tuple[float, int, int]] = [(-math.inf, 0, len(nodes))]
    done = []
    for _ in range(MOST_SPLITS):
        if not waiting or -waiting[0][0] < budget / MOST_SPLITS:
            break
        _, start, end = heapq.heappop(waiting)
        for first, last in ((start, (start + end) // 2), ((start + end) // 2, end)):
            if last > first:
                entry = (-noise(set(map(name_of, nodes[first:last]))), first, last)
                if last - first > 1:
                    heapq.heappush(waiting, entry)
                else:
                    done.append(entry)
    groups = [(-negated, nodes[start:end]) for negated, start, end in (*waiting, *done)]
    return sorted(groups, key=lambda group: group[0] / sum(map(_work, group[1])))


def _work(node: ir.Node) -> float:
    """A node's work, roughly in elements: an NPU does some hundreds of multiply-adds in the time that it writes one."""
    return 1 + multiply_adds(node) / 256 + sum(math.prod(dims(value)) for value in results(node) if is_float(value))


def _noise(ours: Sequence[Sample], expected: Sequence[Sample]) -> float:
    names = [name for name, array in expected[0].items() if array.dtype.kind == "f"] or list(expected[0])
    scores = scored("", names, zip(ours, expected, strict=True))
    return float(10 ** (-min(score.sqnr_db for score in scores) / 10))


def _decibels(noise: float) -> float:
    return round(-10 * math.log10(noise), 2)
