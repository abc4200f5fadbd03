"""A scatter with constant indices, such as `cache[1] = x`, becomes slices that are joined, or else a gather."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import attribute, axis_of, constant, dims, operand
from inlay.rewrite.editor import Editor, Replacement

_REDUCTIONS = {"add": "Add", "max": "Max", "min": "Min", "mul": "Mul"}


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    indices = constant(node.inputs[1])
    if indices is None or not indices.size or not indices.ndim:
        return None
    coordinates = _coordinates(node, indices)
    indexed_shape = dims(x)[: len(coordinates)]
    rows = np.ravel_multi_index(coordinates, indexed_shape, mode="wrap").ravel()
    reduction = _REDUCTIONS.get(attribute(node, "reduction", "none"))
    if reduction and len(np.unique(rows)) < len(rows):
        return None

    box = _box_filled_by(rows, indexed_shape)
    row_shape = dims(x)[len(coordinates) :]
    if box is not None:
        updates = edit.reshape(operand(node, 2), [*map(len, box), *row_shape])
        return _pasted(x, updates, box, 0, reduction, edit)

    row_count = math.prod(indexed_shape)
    table = edit.reshape(x, [row_count, math.prod(row_shape)])
    updates = edit.reshape(operand(node, 2), [len(rows), math.prod(row_shape)])
    if reduction:
        updates = edit.op(reduction, edit.take(table, 0, rows), updates)
    # Of several updates to one row, the last holds.
    sources = np.arange(row_count)
    np.maximum.at(sources, rows, row_count + np.arange(len(rows)))
    return edit.reshape(edit.take(edit.concat([table, updates], 0), 0, sources), dims(x))


def _coordinates(node: ir.Node, indices: Array) -> list[Array]:
    """Where each update goes, along each of the leading axes."""
    if node.op_type == "ScatterND":
        return list(np.moveaxis(indices, -1, 0))
    coordinates: list[Array] = list(np.mgrid[tuple(map(slice, indices.shape))])
    coordinates[axis_of(node, 0)] = indices
    return coordinates


def _box_filled_by(rows: Array, shape: Sequence[int]) -> list[range] | None:
    """The range along each axis, if the rows are just those of such a box, in order."""
    box = [range(along.min(), along.max() + 1) for along in np.unravel_index(rows, shape)]
    if math.prod(map(len, box)) != len(rows) or (np.diff(rows) <= 0).any():
        return None
    return box


def _pasted(
    x: ir.Value, updates: ir.Value, box: Sequence[range], axis: int, reduction: str | None, edit: Editor
) -> ir.Value:
    """The tensor with the updates in the box. Along the axes before `axis`, it has been cut to the box already."""
    if axis == len(box):
        if reduction:
            return edit.op(reduction, x, updates)
        return updates
    span = box[axis]
    size = dims(x)[axis]
    parts = [_pasted(edit.slice(x, axis, span.start, span.stop), updates, box, axis + 1, reduction, edit)]
    if span.start > 0:
        parts.insert(0, edit.slice(x, axis, 0, span.start))
    if span.stop < size:
        parts.append(edit.slice(x, axis, span.stop, size))
    return edit.concat(parts, axis)
