"""Choose what a decoder that fell short is given on its next try."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inlay.task_results import Cause, LayerLoss

# A repair aims at this share of the limit, so that other text stays within it too.
AIM = 0.8
# Beyond this, the next higher precision is the better choice, and that choice is the user's.
MOST_GROWTH = 0.5
# The ranking is an estimate. But if it adds up to less than this share of the measured KL, the cause lies elsewhere.
_LEAST_EXPLAINED = 0.2


@dataclass
class Mends:
    """What earlier tries have decided. None of it changes a step in the build cache."""

    # This counts how often each matrix's bits were raised: from 4 to 8, from 8 to 16, or on the GPU from 4 to fp16.
    more_bits: Counter[str] = field(default_factory=Counter)
    # If this is set, fairly loud tokens get a gain too.
    levels_more: bool = False


def is_explained(kl: float, layers: Sequence[LayerLoss]) -> bool:
    """Whether the ranking accounts for a measured KL."""
    return _LEAST_EXPLAINED * kl <= sum(layer.kl for layer in layers) < math.inf


def losses_by_tensor(layers: Sequence[LayerLoss], cause: Cause, kl: float) -> dict[str, float]:
    """Each tensor's part in a measured KL."""
    estimated = sum(layer.kl for layer in layers)
    losses = {}
    for layer in layers:
        for tensor in layer.tensors:
            if tensor.cause == cause:
                losses[tensor.name] = kl * tensor.kl / estimated
    return losses


def matrices_to_widen(
    losses: Mapping[str, float], extra_bytes: Mapping[str, int], wanted: float, room: float
) -> tuple[list[str], float]:
    """The matrices that save the most KL for each byte, until they save what is `wanted` or fill the `room`.
    Returns them with the KL that they save."""
    candidates = [name for name in extra_bytes if losses.get(name)]
    candidates.sort(key=lambda name: -losses[name] / extra_bytes[name])
    chosen = []
    saved = 0.0
    for name in candidates:
        if saved >= wanted:
            break
        if extra_bytes[name] <= room:
            chosen.append(name)
            saved += losses[name]
            room -= extra_bytes[name]
    return chosen, saved
