"""A table's rows are each scaled to a peak of 1, and scaled back after the lookup. Then 8 bits serve them all."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import axis_of, operand, weights
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

# These are keys of a tensor's `meta`, which all the graphs of a model see.
_HAS_UNIT_ROWS = "has_unit_rows"
_FACTORS = "unit_rows_and_peaks"


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if not looks_up_unscaled_rows(node):
        return None
    table = operand(node)
    assert table.const_value is not None
    known = table.const_value.meta
    if _FACTORS not in known:
        array = weights(table)
        peaks = np.maximum(array.max(axis=1, keepdims=True), -array.min(axis=1, keepdims=True))
        if not np.isfinite(peaks).all():
            return None
        unit_rows = ir.tensor(array / np.where(peaks > 0, peaks, np.float32(1)))
        unit_rows.meta[_HAS_UNIT_ROWS] = True
        known[_FACTORS] = unit_rows, peaks

    unit_rows, peaks = known[_FACTORS]
    indices = operand(node, 1)
    rows = edit.op("Gather", edit.constant(unit_rows), indices)
    return edit.op("Mul", rows, edit.op("Gather", peaks, indices))


def looks_up_unscaled_rows(node: ir.Node) -> bool:
    """Whether the Gather takes rows of a float table that may be changed, and has not been yet."""
    table = operand(node)
    array = free_weight(table)
    return array is not None and array.ndim == 2 and axis_of(node, 0) == 0 and not has_unit_rows(table)


def has_unit_rows(table: ir.Value) -> bool:
    return table.const_value is not None and _HAS_UNIT_ROWS in table.const_value.meta
