"""The precisions of any graph on the HTP, where each node has one of its own."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.spec import Hexagon
from inlay.errors import InputError
from inlay.graph.values import name_of, origin
from inlay.load.recipe import Recipe
from inlay.place.plan import Plan
from inlay.quantize.given import implied_encodings, settled_precision, unencoded
from inlay.quantize.mixed import choose_widths
from inlay.quantize.policy import EITHER_WIDTH, GIVE_DATA, QuantPolicy
from inlay.results import Precision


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
        if pinned:
            plan.requests = replace(plan.requests, pinned=pinned)
            plan.decide()

    def choose_widths(self, plans: Sequence[Plan], goal_db: float | None) -> list[str]:
        return choose_widths(plans, functools.partial(HtpScheme.of, self._chip), goal_db)
