"""Spend a budget of bits where it buys the most accuracy."""

from collections.abc import Mapping
from typing import NamedTuple

NARROW, WIDE = 4, 8
_SCALE_BITS = 32


class Candidate(NamedTuple):
    outputs: int
    inputs: int
    loss: float  # what holding it at 4 bits adds to the KL divergence

    def bits(self, width: int) -> int:
        return self.outputs * (self.inputs * width + _SCALE_BITS)


def widened(candidates: Mapping[str, Candidate], bits_per_weight: float) -> set[str]:
    """The matrices to hold at 8 bits: those that save the most loss for each bit. Scales count against the budget."""
    weights = sum(each.outputs * each.inputs for each in candidates.values())
    spare_bits = bits_per_weight * weights - sum(each.bits(NARROW) for each in candidates.values())
    extra = {name: each.bits(WIDE) - each.bits(NARROW) for name, each in candidates.items()}
    ranked = sorted(candidates, key=lambda name: -candidates[name].loss / extra[name])

    def filled(order: list[str]) -> set[str]:
        room = spare_bits
        chosen = set()
        for name in dict.fromkeys(order):
            if extra[name] <= room:
                room -= extra[name]
                chosen.add(name)
        return chosen

    # A large matrix that just misses the room left can be worth more than the small ones that it would displace.
    greedy = filled(ranked)
    first_left_out = [name for name in ranked if name not in greedy][:1]
    choices = greedy, filled(first_left_out + ranked)
    return max(choices, key=lambda chosen: sum(candidates[name].loss for name in ranked if name in chosen))
