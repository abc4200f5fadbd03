"""Spend a budget of bits where it buys the most accuracy."""

from collections.abc import Mapping
from typing import NamedTuple

NARROW = 4
WIDE = 8
_SCALE_BITS = 32


class Candidate(NamedTuple):
    outputs: int
    inputs: int
    # This is what holding the matrix at 4 bits adds to the KL divergence.
    loss: float

    def bits(self, width: int) -> int:
        return self.outputs * (self.inputs * width + _SCALE_BITS)


def widened(candidates: Mapping[str, Candidate], bits_per_weight: float) -> set[str]:
    """The matrices to hold at 8 bits: those that save the most loss for each bit. Scales count against the budget."""
    weights = 0
    narrow_bits = 0
    extra_bits = {}
    for name, candidate in candidates.items():
        weights += candidate.outputs * candidate.inputs
        narrow_bits += candidate.bits(NARROW)
        extra_bits[name] = candidate.bits(WIDE) - candidate.bits(NARROW)
    spare_bits = bits_per_weight * weights - narrow_bits
    ranked = sorted(candidates, key=lambda name: -candidates[name].loss / extra_bits[name])

    def filled(order: list[str]) -> set[str]:
        room = spare_bits
        chosen = set()
        for name in order:
            if name not in chosen and extra_bits[name] <= room:
                room -= extra_bits[name]
                chosen.add(name)
        return chosen

    def saved_loss(chosen: set[str]) -> float:
        return sum(candidates[name].loss for name in ranked if name in chosen)

    greedy = filled(ranked)
    left_out = [name for name in ranked if name not in greedy]
    if not left_out:
        return greedy
    # A large matrix that just misses the room left can be worth more than the small ones that it would displace.
    displacing = filled([left_out[0], *ranked])
    if saved_loss(displacing) > saved_loss(greedy):
        return displacing
    return greedy
