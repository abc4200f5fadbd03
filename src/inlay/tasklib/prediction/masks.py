"""Masks, in COCO's run-length form and as polygons."""

from typing import Any, TypedDict

import contourpy
import numpy as np
import pycocotools.mask

from inlay.graph.arrays import Array


class RunLengths(TypedDict):
    """A mask as COCO's tools hold it."""

    # These are the height and the width.
    size: list[int]
    counts: str


def encoded(mask: Array) -> RunLengths:
    found = pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": found["size"], "counts": found["counts"].decode()}


def decoded(mask: RunLengths) -> Array:
    is_set: Array = pycocotools.mask.decode(mask).astype(bool)
    return is_set


def mask_ious(masks: list[RunLengths], others: list[RunLengths]) -> Array:
    """The intersection over the union, of each of the `masks` with each of the `others`."""
    ious = pycocotools.mask.iou(masks, others, [False] * len(others))
    return np.reshape(ious, (len(masks), len(others)))


def polygon(mask: Array) -> Array:
    """The x and y of the corners of one polygon around a mask that is not empty, where a pixel's centre is at 0.5.

    Separate pieces are joined by lines of no width, and holes are filled.
    """
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    framed = np.pad(mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1], 1)
    # Each piece has the points of its outer ring and then of its holes, and the offsets at which those start.
    pieces: Any = contourpy.contour_generator(z=framed, fill_type="OuterOffset").filled(0.5, 1.5)
    outlines = [_corners(piece[: ends[1] - 1]) for piece, ends in zip(*pieces, strict=True)]

    whole, *others = sorted(outlines, key=len, reverse=True)
    for outline in others:
        whole = _joined(whole, outline)
    corners: Array = whole + np.array([columns[0], rows[0]]) - 0.5
    return corners


def _corners(ring: Array) -> Array:
    """The ring without the points that lie on a straight line."""
    coming = ring - np.roll(ring, 1, axis=0)
    going = np.roll(ring, -1, axis=0) - ring
    corners: Array = ring[coming[:, 0] * going[:, 1] != coming[:, 1] * going[:, 0]]
    return corners


def _joined(ring: Array, other: Array) -> Array:
    """One ring, which leaves the first where it comes near the other, goes round that, and comes back the same way."""
    here = np.square(ring - other.mean(axis=0)).sum(axis=1).argmin()
    there = np.square(other - ring[here]).sum(axis=1).argmin()
    return np.vstack([ring[: here + 1], other[there:], other[: there + 1], ring[here:]])
