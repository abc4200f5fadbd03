"""The precisions of any graph on the HTP, where each node has one of its own."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import get_args

import onnx_ir as ir

from inlay.backends.qnn.prover import HtpProver
from inlay.backends.qnn.spec import Hexagon
from inlay.errors import InputError
from inlay.graph.encodings import Encoding
from inlay.graph.parts import joining_nodes
from inlay.graph.values import name_of, origin, results
from inlay.graph.whole_numbers import whole_number_tensors
from inlay.load.recipe import Recipe
from inlay.place.beyond_fp16 import leave_tiny_floors_to_the_cpu
from inlay.place.islands import leave_islands_to_the_cpu
from inlay.place.plan import Plan
from inlay.place.rounding import round_whole_numbers
from inlay.place.sizes import leave_sizes_to_the_cpu
from inlay.place.verdicts import decide
from inlay.quantize.auto import choose_widths
from inlay.quantize.compensation import compensate
from inlay.quantize.encodings import HEADROOM
from inlay.quantize.given import implied_encodings, settled_precision, unencoded
from inlay.quantize.policy import EITHER_WIDTH, GIVE_DATA, QuantPolicy
from inlay.quantize.qdq import LARGEST_HALF
from inlay.quantize.wide_ranges import ONE_SCALE, joins_of_unlike_parts, largest_value, roots_of_squares
from inlay.results import Precision
from inlay.targets.rule import Objection


class HtpPolicy(QuantPolicy):
    def __init__(self, chip: Hexagon) -> None:
        self._chip = chip

    def precisions(self, recipe: Recipe, *, has_ranges: bool) -> tuple[Precision, ...]:
        chip = self._chip
        if not chip.fp16 and "fp16" in (recipe.precision, *(choice.precision for choice in recipe.nodes)):
            raise InputError(f"the NPU of {chip.name} has no fp16.", f"use w8a16, and {GIVE_DATA}")
        if has_ranges:
            return tuple(each for each in get_args(Precision) if each == recipe.precision) or EITHER_WIDTH
        if recipe.precision in EITHER_WIDTH or not chip.fp16:
            why = recipe.precision if recipe.precision in EITHER_WIDTH else f"{chip.name} has no fp16, and quantizing"
            other = ", or use --precision fp16" if chip.fp16 else ""
            raise InputError(f"{why} needs calibration data, and none was given.", GIVE_DATA + other)
        return ("fp16",)

    def has_higher_precision(self, used: Collection[str]) -> bool:
        return any(each != ("fp16" if self._chip.fp16 else "w8a16") for each in used)

    def settle(self, plan: Plan, *, has_data: bool) -> None:
        """Keep the encodings of a model that came quantized. With no data, a node that they miss runs in fp16."""
        known = implied_encodings(plan.graph, plan.component.encodings)
        spans = {name: encoding.span for name, encoding in known.items()}
        plan.ranges |= spans
        plan.exact_ranges |= spans
        pinned: dict[str, Precision] = {}
        for node in plan.graph:
            is_users_choice = origin(node) in plan.requests.by_node
            if (settled := settled_precision(node, known)) and not is_users_choice:
                pinned[name_of(node)] = settled
            elif not has_data and unencoded(node, known) and set(plan.decisions[node].precisions) & set(EITHER_WIDTH):
                if not self._chip.fp16 or is_users_choice:
                    raise InputError(
                        f'node "{origin(node)}" is to be quantized, and nothing gives the range of '
                        f'"{unencoded(node, known)[0].name}".',
                        GIVE_DATA,
                    )
                pinned[name_of(node)] = "fp16"
        plan.requests = replace(plan.requests, pinned=self._for_wide_ranges(plan, known) | pinned)
        plan.decide()
        leave_tiny_floors_to_the_cpu(plan)
        leave_sizes_to_the_cpu(plan)
        leave_islands_to_the_cpu(plan)
        round_whole_numbers(plan)

    def _for_wide_ranges(self, plan: Plan, known: Collection[str]) -> dict[str, Precision]:
        """Higher precisions for the nodes that need them. A join that fp16 cannot take is left to the CPU."""
        on_cpu = {node for node, decision in plan.decisions.items() if not decision.precisions}

        def is_free(node: ir.Node) -> bool:
            is_settled = origin(node) in plan.requests.by_node or node.outputs[0].name in known
            return node not in on_cpu and not is_settled and node.outputs[0].name in plan.ranges

        def fits_half(nodes: Sequence[ir.Node]) -> bool:
            takes = all(decide(node, plan.rules, ["fp16"], plan.refusals).precisions for node in nodes)
            return takes and HEADROOM * largest_value(nodes, plan.ranges) < LARGEST_HALF

        if plan.requests.default == ("fp16",):
            return {}
        raised: dict[str, Precision] = {}
        whole = whole_number_tensors(plan.graph)
        for node in filter(is_free, plan.graph):
            names = (name_of(value) for value in results(node) if value.name in whole)
            if any(not Encoding.for_whole_numbers(8, *plan.ranges[name]) for name in names):
                raised[name_of(node)] = "w8a16"
        for nodes in roots_of_squares(plan.graph):
            if all(map(is_free, nodes)):
                raised.update(dict.fromkeys(map(name_of, nodes), "fp16" if fits_half(nodes) else "w8a16"))
        for node in filter(is_free, joins_of_unlike_parts(plan.graph, plan.ranges, on_cpu)):
            if fits_half([node]):
                raised[name_of(node)] = "fp16"
            elif any(node in joining_nodes(output) for output in plan.graph.outputs):
                plan.keep_on_the_cpu([node], Objection(ONE_SCALE, ""))
            else:
                raised[name_of(node)] = "w8a16"
        return raised

    def choose_widths(self, plans: Sequence[Plan], goal_db: float | None) -> list[str]:
        compensate(plans)
        return choose_widths(plans, HtpProver(self._chip), goal_db)
