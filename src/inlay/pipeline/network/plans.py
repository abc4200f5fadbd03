"""Decide the place and precision of each node of a rewritten graph, and split it into stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.extract import extract
from inlay.graph.operators import multiply_adds
from inlay.graph.values import name_of, origin
from inlay.load.samples import Samples
from inlay.pipeline.network.calibration import fit_masks, measure_ranges
from inlay.pipeline.network.options import EITHER_WIDTH, GIVE_DATA
from inlay.pipeline.network.variants import Variant
from inlay.place.stages import Stage, split_into_stages
from inlay.place.verdicts import Decision, Wishes, decide_all
from inlay.quantize.calibrate import Range
from inlay.quantize.given import implied_encodings, settled_precision, unencoded
from inlay.quantize.lowering import lower
from inlay.quantize.mixed import choose_widths
from inlay.quantize.scheme import Scheme, whole_number_tensors
from inlay.results import NodeVerdict, Precision
from inlay.targets import Target

# The search for widths holds this many samples at most, and fewer of a large model's.
_SEARCH_SAMPLES, _SEARCH_MULTIPLY_ADDS = range(4, 33), 5e10


@dataclass
class Plan:
    variant: Variant
    target: Target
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

    def scheme(self) -> Scheme:
        whole = whole_number_tensors(self.variant.model.graph)
        return Scheme(self.target, self.precisions(), self.ranges, self.variant.given, self.exact_ranges, whole)

    def stages(self) -> list[Stage]:
        on_npu = {node for node, decision in self.decisions.items() if decision.precisions}
        return split_into_stages(self.variant.model.graph, on_npu, self.cut_at)

    def quantized(self, nodes: Sequence[ir.Node], name: str) -> ir.Model:
        model = extract(nodes, name)
        lower(model, self.scheme())
        return model

    def fallbacks(self) -> list[NodeVerdict]:
        """One for each of the user's nodes that stays on the CPU, wholly or in part."""
        operators = {name_of(node): node.op_type for node in self.variant.original.graph}
        found: dict[str, NodeVerdict] = {}
        for node, decision in self.decisions.items():
            if not decision.precisions:
                found.setdefault(origin(node), decision.verdict(node, operators.get(origin(node))))
        return list(found.values())

    def keep_given_encodings(self, *, has_data: bool) -> None:
        """With no data, a node that the model's own encodings do not cover runs in fp16."""
        graph, pinned = self.variant.model.graph, {}
        known = implied_encodings(graph, self.variant.given)
        spans = {name: encoding.span for name, encoding in known.items()}
        self.ranges, self.exact_ranges = self.ranges | spans, self.exact_ranges | spans
        self.decide()
        for node in graph:
            if (settled := settled_precision(node, known)) and origin(node) not in self.wishes.by_node:
                pinned[name_of(node)] = settled
            elif not has_data and unencoded(node, known) and set(self.decisions[node].precisions) & set(EITHER_WIDTH):
                if not self.target.fp16 or origin(node) in self.wishes.by_node:
                    raise InputError(
                        f'node "{origin(node)}" is to be quantized, and nothing gives the range of '
                        f'"{unencoded(node, known)[0].name}".',
                        GIVE_DATA,
                    )
                pinned[name_of(node)] = "fp16"
        self.wishes = replace(self.wishes, pinned=pinned)
        self.decide()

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


def choose_precisions(plans: Sequence[Plan], samples: dict[str, Samples], goal_db: float) -> Iterable[str]:
    """Yields warnings. A model's first graph decides for its others."""
    for plan in plans:
        first = next(other for other in plans if other.variant.file is plan.variant.file)
        free = [node for node, decision in plan.decisions.items() if decision.precisions == EITHER_WIDTH]
        if first is not plan or not free:
            plan.widths = first.widths
            continue
        with progress.step("choose 8 or 16 bits"):
            chosen = plan.samples_worth(samples[plan.variant.name], _SEARCH_MULTIPLY_ADDS, _SEARCH_SAMPLES)
            plan.widths, reached = choose_widths(plan.variant.model, plan.scheme(), free, chosen, goal_db)
        if reached < goal_db:
            yield (
                f"{plan.variant.name} reaches {reached:.1f} dB, short of the {goal_db:g} dB wanted, and more 16-bit "
                "activations would not help. `inlay verify` names the layers; a recipe can give them fp16."
            )
