"""A model's map of labels, enlarged to the photo, in standard operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from inlay.tasklib.modalities.encoder import ItemInGraph
from inlay.tasklib.modalities.photos.resampling import Stretch, resized

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr


def labels_on_the_photo(item: ItemInGraph, planes: Expr, unseen: int, *, are_indices: bool) -> Expr:
    """The planes are one of indices, or a score for each label. A pixel that a crop has cut off is `unseen`."""
    region, size = item.region_and_size
    start = region[:2].round().at_least(0)
    stop = region[2:].round().at_most(size)
    seen = stop - start

    # This is where those pixels lie on the model's own map.
    map_size = planes.graph.sizes(planes.size(2), planes.size(1)).astype(np.float64)
    extent = region[2:] - region[:2]
    map_start = ((start - region[:2]) / extent).clip(0, 1) * map_size
    map_stop = ((stop - region[:2]) / extent).clip(0, 1) * map_size
    across, down = (Stretch(map_start[axis], map_stop[axis], seen[axis], seen[axis].arange()) for axis in (0, 1))

    if are_indices:
        labels = resized(planes, across, down, "nearest")[0]
    else:
        second_best = planes.top(2)[0][1]
        contenders = (planes >= second_best).any(1, 2).nonzero()
        best = resized(planes[contenders], across, down, "bilinear").argmax(0)
        labels = contenders.astype(np.int32)[best]
    rest = size - stop
    return labels.pad([start[1], start[0]], [rest[1], rest[0]], unseen)
