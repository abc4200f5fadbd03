"""A plan for Hexagon, where each node has a precision of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.graph.extract import extract
from inlay.graph.values import name_of, origin
from inlay.load.samples import Samples
from inlay.pipeline.network.options import EITHER_WIDTH, GIVE_DATA
from inlay.pipeline.network.plans import Plan
from inlay.quantize.given import implied_encodings, settled_precision, unencoded
from inlay.quantize.lowering import lower
from inlay.quantize.mixed import choose_widths
from inlay.quantize.scheme import Scheme, whole_number_tensors
from inlay.targets import Hexagon

# The search for widths holds this many samples at most, and fewer of a large model's.
_SEARCH_SAMPLES, _SEARCH_MULTIPLY_ADDS = range(4, 33), 5e10


@dataclass
class HtpPlan(Plan):
    target: Hexagon

    def scheme(self) -> Scheme:
        whole = whole_number_tensors(self.variant.model.graph)
        return Scheme(self.target, self.precisions(), self.ranges, self.variant.given, self.exact_ranges, whole)

    def quantized(self, nodes: Sequence[ir.Node], name: str) -> ir.Model:
        model = extract(nodes, name)
        lower(model, self.scheme())
        return model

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


def choose_precisions(plans: Sequence[HtpPlan], samples: dict[str, Samples], goal_db: float) -> Iterable[str]:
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
