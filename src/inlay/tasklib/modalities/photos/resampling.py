"""Pillow's resizing in standard operators, to the bit.

ONNX's Resize lacks three of Pillow's filters and its fractional boxes, and does not round as Pillow does. So the graph
works out the same weights, and applies them as small matrices.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from inlay.load.media.preprocessing import Filter

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr

# A filter reaches so many pixels to each side, or more where it shrinks a picture.
_SUPPORTS = {"box": 0.5, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
# Pillow's weights for bytes are integers, in which this stands for 1.
_ONE = 2**22
# So many neighbouring rows of the result share one matrix, over the few rows of the picture that they read.
_BLOCK = 8


@dataclass(frozen=True)
class Stretch:
    """Along one axis, a picture from `start` to `stop` becomes `size` pixels, of which only the `kept` are computed.

    All are doubles, and `kept` is a vector that does not decrease.
    """

    start: Expr
    stop: Expr
    size: Expr
    kept: Expr

    def either(self, condition: Expr, otherwise: Stretch) -> Stretch:
        return Stretch(
            self.start.where(condition, otherwise.start),
            self.stop.where(condition, otherwise.stop),
            self.size.where(condition, otherwise.size),
            self.kept.either(condition, otherwise.kept),
        )

    def origin_and_step(self) -> tuple[Expr, Expr]:
        """Pillow holds a box in single precision."""
        start = self.start.astype(np.float32)
        length = self.stop.astype(np.float32) - start
        return start.astype(np.float64), length.astype(np.float64) / self.size


def resized(planes: Expr, across: Stretch, down: Stretch, resampling: Filter) -> Expr:
    """Bytes or floats, by plane, row and column. The nearest filter takes any type."""
    if resampling == "nearest":
        return planes[:, _nearest(down, planes.size(1)), _nearest(across, planes.size(2))]

    def in_two_passes(picture: Expr, first: Stretch, second: Stretch) -> Expr:
        """The first pass is over the rows, and the result is transposed."""
        return _filtered_rows(_filtered_rows(picture, first, resampling).transpose(0, 2, 1), second, resampling)

    by_column = planes.transpose(0, 2, 1)
    if planes.dtype != np.uint8:
        return in_two_passes(by_column, across, down)
    # Bytes are rounded after each pass, so the order matters. Pillow 13 starts with the rows if it loses many more.
    lost_rows = planes.size(1).astype(np.float64) - down.size
    lost_columns = planes.size(2).astype(np.float64) - across.size
    rows_first = lost_rows > (2 * lost_columns).at_least(0)
    first = down.either(rows_first, across)
    second = across.either(rows_first, down)
    result = in_two_passes(planes.either(rows_first, by_column), first, second)
    return result.transpose(0, 2, 1).either(rows_first, result)


def interpolated(planes: Expr, across: Stretch, down: Stretch) -> Expr:
    """Floats, each from the four nearest pixels of the whole picture, with no antialiasing."""
    above, below, weights = _neighbours(down)
    weights = weights[:, None]
    rows = planes[:, above].astype(np.float32) * (1 - weights) + planes[:, below].astype(np.float32) * weights
    left, right, weights = _neighbours(across)
    return rows[:, :, left] * (1 - weights) + rows[:, :, right] * weights


def _neighbours(stretch: Stretch) -> tuple[Expr, Expr, Expr]:
    """The pixel before each centre, the one after it, and the weight of the latter."""
    last = stretch.stop - 1
    centres = ((stretch.kept + 0.5) * stretch.stop / stretch.size - 0.5).clip(0, last)
    before = centres.floor()
    after = (before + 1).at_most(last)
    return before.astype(np.int64), after.astype(np.int64), (centres - before).astype(np.float32)


def _nearest(stretch: Stretch, length: Expr) -> Expr:
    """Pillow adds up its steps, and that sum's rounding decides a centre that lies on the edge of two pixels."""
    origin, step = stretch.origin_and_step()
    graph = origin.graph
    steps = step.op("Expand", graph.sizes(stretch.kept[-1]))
    centres = graph.concat([(origin + step * 0.5)[None], steps]).cumsum()
    return centres[stretch.kept.astype(np.int64)].astype(np.int64).at_most(length - 1)


def _filtered_rows(planes: Expr, stretch: Stretch, resampling: Filter) -> Expr:
    count = stretch.kept.size(0)
    rows, weights = _rows_and_weights(stretch, planes.size(1).astype(np.float64), resampling)
    if planes.dtype == np.uint8:
        fixed_point = (weights * _ONE + weights.op("Sign") * 0.5).astype(np.int32)
        sums = fixed_point @ planes[:, rows].astype(np.int32)
        blocks = ((sums + _ONE // 2) / _ONE).clip(0, 255).astype(np.uint8)
    else:
        blocks = weights.astype(planes.dtype) @ planes[:, rows]
    return blocks.reshape(planes.size(0), -1, planes.size(2))[:, :count]


def _rows_and_weights(stretch: Stretch, length: Expr, resampling: Filter) -> tuple[Expr, Expr]:
    """The rows that each block reads, [blocks, span], and their weights, [blocks, _BLOCK, span]."""
    count = stretch.kept.size(0)
    whole_blocks = (count + (_BLOCK - 1)) / _BLOCK * _BLOCK
    kept = stretch.kept[whole_blocks.arange().at_most(count - 1)].reshape(-1, _BLOCK, 1)
    origin, step = stretch.origin_and_step()
    centres = origin + (kept + 0.5) * step
    widening = step.at_least(1)
    support = widening * _SUPPORTS[resampling]
    first = (centres - support + 0.5).floor().at_least(0)
    after = (centres + support + 0.5).floor().at_most(length)

    block_first = first[:, :1]
    rows = block_first + (after - block_first).max().arange()
    weights = _kernel((rows - centres + 0.5) * (1 / widening), resampling)
    weights = weights.where((rows >= first) & (rows < after), 0)
    totals = weights.sum(2)[:, :, None]
    weights = weights / totals.where(~totals.equals(0), 1)
    return rows[:, 0].at_most(length - 1).astype(np.int64), weights


def _kernel(offsets: Expr, resampling: Filter) -> Expr:
    if resampling == "box":
        return ((offsets > -0.5) & (offsets <= 0.5)).astype(np.float64)
    distance = offsets.op("Abs")
    if resampling == "bilinear":
        weights = 1 - distance
    elif resampling == "bicubic":
        near = (1.5 * distance - 2.5) * distance * distance + 1
        far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
        weights = near.where(distance < 1, far)
    elif resampling == "hamming":
        cosine = ((distance + 0.5) * math.pi).op("Sin")
        weights = _sinc(distance) * (cosine * np.float32(0.46) + np.float32(0.54))
    else:
        weights = _sinc(distance) * _sinc(distance / 3)
    return weights.where(distance < _SUPPORTS[resampling], 0)


def _sinc(distance: Expr) -> Expr:
    angle = distance * math.pi
    return (angle.op("Sin") / angle).where(distance > 0, 1)
