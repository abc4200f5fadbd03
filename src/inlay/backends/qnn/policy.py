"""The precisions of any graph on the HTP, where each node has one of its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import onnx_ir as ir

from inlay.backends.qnn.spec import Hexagon
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.parts import joining_nodes
from inlay.graph.values import name_of, origin, results
from inlay.graph.whole_numbers import whole_number_tensors
from inlay.load.recipe import Recipe
from inlay.place.islands import leave_decoding_to_the_cpu, leave_islands_to_the_cpu
from inlay.place.logarithms import leave_wide_logarithms_to_the_cpu, logarithms_open_to_samples
from inlay.place.plan import Plan
from inlay.place.rounding import round_whole_numbers
from inlay.place.sizes import leave_sizes_to_the_cpu
from inlay.place.verdicts import decide
from inlay.quantize.compensation import compensate
from inlay.quantize.encodings import HEADROOM
from inlay.quantize.given import implied_encodings, settled_precision, unencoded
from inlay.quantize.policy import EITHER_WIDTH, GIVE_DATA, QuantPolicy
from inlay.quantize.qdq import LARGEST_HALF
from inlay.quantize.wide_ranges import (
    ONE_SCALE,
    joins_of_unlike_parts,
    joins_open_to_samples,
    largest_value,
    roots_of_squares,
)
from inlay.results import Precision
from inlay.targets.rule import Objection


class HtpPolicy(QuantPolicy):
    def __init__(self, chip: Hexagon) -> None:
        self._chip = chip

    def precisions(self, recipe: Recipe, *, has_ranges: bool) -> tuple[Precision, ...]:
        chip = self._chip
        asks_for_fp16 = recipe.precision == "fp16" or any(choice.precision == "fp16" for choice in recipe.nodes)
        if asks_for_fp16 and not chip.fp16:
            raise InputError(f"the NPU of {chip.name} has no fp16.", f"use w8a16, and {GIVE_DATA}")
        if has_ranges:
            for precision in get_args(Precision):
                if precision == recipe.precision:
                    return (precision,)
            return EITHER_WIDTH

        if recipe.precision in EITHER_WIDTH:
            next_step = GIVE_DATA
            if chip.fp16:
                next_step += ", or use --precision fp16"
            raise InputError(f"{recipe.precision} needs calibration data, and none was given.", next_step)
        if not chip.fp16:
            cause = f"{chip.name} has no fp16, and quantizing needs calibration data, and none was given."
            raise InputError(cause, GIVE_DATA)
        return ("fp16",)

    def has_higher_precision(self, used: Collection[str]) -> bool:
        highest = "fp16" if self._chip.fp16 else "w8a16"
        return any(precision != highest for precision in used)

    def settle(self, plan: Plan, *, has_data: bool) -> None:
        """Keep the encodings of a model that came quantized. With no data, a node that they miss runs in fp16."""
        known = implied_encodings(plan.graph, plan.component.encodings)
        spans = {name: encoding.span for name, encoding in known.items()}
        plan.ranges |= spans
        plan.exact_ranges |= spans
        pinned = self._for_given_encodings(plan, known, has_data=has_data)
        plan.requests = replace(plan.requests, pinned=self._for_wide_ranges(plan, known) | pinned)
        plan.decide()
        leave_wide_logarithms_to_the_cpu(plan)
        leave_sizes_to_the_cpu(plan)
        leave_decoding_to_the_cpu(plan)
        leave_islands_to_the_cpu(plan)
        round_whole_numbers(plan)

    def open_to_samples(self, plan: Plan) -> list[ir.Node]:
        nodes = logarithms_open_to_samples(plan)
        if not self._chip.fp16:
            nodes += joins_open_to_samples(plan)
        return nodes

    def _for_given_encodings(
        self, plan: Plan, known: Mapping[str, Encoding], *, has_data: bool
    ) -> dict[str, Precision]:
        """The precisions that the known encodings settle, and fp16 for the nodes whose ranges nothing gives."""
        pinned: dict[str, Precision] = {}
        for node in plan.graph:
            is_users_choice = origin(node) in plan.requests.by_node
            settled = settled_precision(node, known)
            if settled and not is_users_choice:
                pinned[name_of(node)] = settled
                continue
            if has_data:
                continue
            without_range = unencoded(node, known)
            if not without_range or set(plan.decisions[node].precisions).isdisjoint(EITHER_WIDTH):
                continue
            if not self._chip.fp16 or is_users_choice:
                raise InputError(
                    f'node "{origin(node)}" is to be quantized, and nothing gives the range of '
                    f'"{without_range[0].name}".',
                    GIVE_DATA,
                )
            pinned[name_of(node)] = "fp16"
        return pinned

    def _for_wide_ranges(self, plan: Plan, known: Collection[str]) -> dict[str, Precision]:
        """Higher precisions for the nodes that need them. A join that fp16 cannot take is left to the CPU."""
        if plan.requests.default == ("fp16",):
            return {}
        on_cpu = {node for node, decision in plan.decisions.items() if not decision.precisions}

        def is_free(node: ir.Node) -> bool:
            is_settled = origin(node) in plan.requests.by_node or node.outputs[0].name in known
            return node not in on_cpu and not is_settled and node.outputs[0].name in plan.ranges

        raised: dict[str, Precision] = {}
        whole_numbers = whole_number_tensors(plan.graph)
        for node in plan.graph:
            if is_free(node) and _counts_beyond_8_bits(node, whole_numbers, plan):
                raised[name_of(node)] = "w8a16"

        for nodes in roots_of_squares(plan.graph):
            if all(is_free(node) for node in nodes):
                precision: Precision = "fp16" if _fits_fp16(nodes, plan) else "w8a16"
                for node in nodes:
                    raised[name_of(node)] = precision

        for node in joins_of_unlike_parts(plan.graph, plan.ranges, on_cpu):
            if not is_free(node):
                continue
            if _fits_fp16([node], plan):
                raised[name_of(node)] = "fp16"
            elif any(node in joining_nodes(output) for output in plan.graph.outputs):
                plan.keep_on_the_cpu([node], Objection(ONE_SCALE, ""))
            else:
                raised[name_of(node)] = "w8a16"
        return raised

    def fit_weights(self, plans: Sequence[Plan]) -> None:
        compensate(plans)


def _counts_beyond_8_bits(node: ir.Node, whole_numbers: Collection[str], plan: Plan) -> bool:
    """Whether a result of the node holds whole numbers that 8 bits cannot hold exactly."""
    for value in results(node):
        if value.name in whole_numbers:
            low, high = plan.ranges[name_of(value)]
            if Encoding.for_whole_numbers(8, low, high) is None:
                return True
    return False


def _fits_fp16(nodes: Sequence[ir.Node], plan: Plan) -> bool:
    """Whether the NPU takes all the nodes in fp16, and their values stay within its range."""
    for node in nodes:
        if not decide(node, plan.rules, ["fp16"], plan.refusals).precisions:
            return False
    return HEADROOM * largest_value(nodes, plan.ranges) < LARGEST_HALF
