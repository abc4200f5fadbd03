"""Change what a decoder's next try will be, from the layers that its last try blamed."""

from collections.abc import Sequence

from inlay.models.decoder import HEAD_WEIGHT
from inlay.quantize.decoder import mending
from inlay.quantize.decoder.feed import DecoderFeed
from inlay.task_results import LayerLoss

_MOST_NAMED_MATRICES = 3


def is_clipped(layers: Sequence[LayerLoss], kl: float) -> bool:
    """Whether most of a measured KL comes from values that calibration did not foresee."""
    if not mending.is_explained(kl, layers):
        return False
    return sum(mending.losses_by_tensor(layers, "clipping", kl).values()) > kl / 2


def calibrate_also_on(feed: DecoderFeed, sequences: Sequence[Sequence[int]]) -> None:
    feed.sequences = [*feed.sequences, *sequences]


def mend(feed: DecoderFeed, layers: Sequence[LayerLoss], kl: float, goal: float, *, may_grow: bool) -> str | None:
    """Change what the feed stores next, so as to bring a measured KL within the goal. Returns a sentence on the
    change, or None if none would be worth its cost."""
    if not mending.is_explained(kl, layers):
        return None
    wanted = kl - mending.AIM * goal
    rounding = mending.losses_by_tensor(layers, "rounding", kl)
    saved_by_leveling = sum(rounding.get(name, 0.0) for name in feed.stored.could_be_leveled)
    if saved_by_leveling > wanted / 4:
        feed.mends.levels_more = True
        return "Fairly loud tokens are scaled down too."
    if not may_grow:
        return None

    losses = mending.losses_by_tensor(layers, "weights", kl)
    losses[HEAD_WEIGHT] = sum(loss for name, loss in losses.items() if name.startswith(HEAD_WEIGHT))
    room = (1 + mending.MOST_GROWTH) * feed.first_weight_bytes - feed.weight_bytes
    names, saved = mending.matrices_to_widen(losses, feed.stored.extra_bytes, wanted, room)
    if saved < min(kl - goal, kl / 2):
        return None
    feed.mends.more_bits.update(names)
    names.sort(key=lambda name: -losses[name])
    listed = ", ".join(names[:_MOST_NAMED_MATRICES])
    if len(names) > _MOST_NAMED_MATRICES:
        listed += f" and {len(names) - _MOST_NAMED_MATRICES} other matrices"
    return f"More bits went to {listed}."
