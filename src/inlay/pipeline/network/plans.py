"""Decide the place and precision of each node of a rewritten graph, and split it into stages."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay import progress
from inlay.graph.arrays import Array
from inlay.graph.operators import multiply_adds
from inlay.graph.values import is_float, name_of, origin, users_operators
from inlay.load.samples import Samples
from inlay.pipeline.network.calibration import fit_masks, measure_ranges
from inlay.pipeline.network.variants import Variant
from inlay.place.stages import Stage, split_into_stages
from inlay.place.verdicts import Decision, Wishes, decide_all
from inlay.quantize.calibrate import Range
from inlay.results import NodeVerdict, Precision
from inlay.targets import Chip


@dataclass
class Plan:
    variant: Variant
    target: Chip
    wishes: Wishes
    cut_at: Sequence[str]
    ranges: dict[str, Range] = field(default_factory=dict)
    exact_ranges: dict[str, Range] = field(default_factory=dict)
    widths: dict[str, Precision] = field(default_factory=dict)  # for nodes that could have either
    refusals: dict[tuple[str, Precision], str] = field(default_factory=dict)
    decisions: dict[ir.Node, Decision] = field(default_factory=dict)

    def decide(self) -> None:
        self.decisions = decide_all(self.variant.model.graph, self.target, self.wishes, self.refusals)

    def precisions(self) -> dict[str, Precision]:
        taken = {name_of(node): decision.precisions for node, decision in self.decisions.items() if decision.precisions}
        return {name: self.widths[name] if self.widths.get(name) in each else each[-1] for name, each in taken.items()}

    def stages(self) -> list[Stage]:
        on_npu = {node for node, decision in self.decisions.items() if decision.precisions}
        return split_into_stages(self.variant.model.graph, on_npu, self.cut_at)

    def fallbacks(self) -> list[NodeVerdict]:
        """One for each of the user's nodes that stays on the CPU, wholly or in part."""
        operators = users_operators(self.variant.original.graph)
        found: dict[str, NodeVerdict] = {}
        for node, decision in self.decisions.items():
            if not decision.precisions:
                found.setdefault(origin(node), decision.verdict(node, operators.get(origin(node))))
        return list(found.values())

    def assume_ranges(self) -> None:
        """Where only placement is asked, any will do."""
        graph = self.variant.model.graph
        floats = filter(is_float, (*graph.inputs, *(value for node in graph for value in node.outputs)))
        self.ranges = dict.fromkeys(map(name_of, floats), Range(-4, 4)) | self.ranges

    def samples_worth(self, samples: Samples, multiply_adds_at_most: float, counts: range) -> list[dict[str, Array]]:
        """Spread over the data, and as many as that much work allows."""
        work = max(sum(map(multiply_adds, self.variant.model.graph)), 1)
        count = min(max(int(multiply_adds_at_most / work), counts[0]), counts[-1], samples.count)
        return list(itertools.islice(samples, 0, samples.count // count * count, samples.count // count))


def calibrate(plans: Sequence[Plan], samples: dict[str, Samples]) -> None:
    """The graphs of one model get the same ranges, so that their biases and tables are equal too."""
    with progress.step("calibrate", sum(each.count for each in samples.values())) as advance:
        measured = [measure_ranges(plan.variant, samples[plan.variant.name], advance) for plan in plans]
    for plan, own in zip(plans, measured, strict=True):
        for other, theirs in zip(plans, measured, strict=True):
            if other.variant.file is plan.variant.file:
                own = {name: span.union(theirs.get(name, span)) for name, span in own.items()}
        plan.ranges, plan.exact_ranges = own, fit_masks(plan.variant, own)
