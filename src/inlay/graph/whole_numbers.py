"""Find the float tensors that hold whole numbers for any input: counts, positions, class ids and masks."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import MOVES_DATA, data_inputs
from inlay.graph.values import constant, is_float, name_of, operands

# These operators give whole numbers if they read only whole numbers.
_KEEP_WHOLE = MOVES_DATA | {
    "Abs",
    "Add",
    "Cast",
    "Concat",
    "CumSum",
    "Max",
    "Min",
    "Mul",
    "Neg",
    "ReduceSum",
    "Sub",
    "Where",
}


def whole_number_tensors(graph: ir.Graph) -> set[str]:
    whole: set[str] = set()
    for node in graph:
        if not _gives_whole_numbers(node, whole):
            continue
        for value in node.outputs:
            if is_float(value):
                whole.add(name_of(value))
    return whole


def _gives_whole_numbers(node: ir.Node, whole: set[str]) -> bool:
    if node.op_type in _KEEP_WHOLE:
        return all(_is_whole(value, whole) for _, value in data_inputs(node))
    if node.op_type == "Clip":
        return all(_is_whole(value, whole) for value in operands(node))
    return node.op_type in ("Ceil", "Floor", "Round")


def _is_whole(value: ir.Value, whole: set[str]) -> bool:
    array = constant(value)
    if array is not None and is_float(value):
        # The first few values settle it for a table of weights, which can have millions.
        return _are_small_and_whole(array.flat[:64]) and _are_small_and_whole(array)
    if value.name in whole:
        return True
    return value.dtype is not None and not value.dtype.is_floating_point()


def _are_small_and_whole(array: Array) -> bool:
    is_small = np.abs(array).max(initial=0) < 2**11
    return bool(is_small and (array == np.rint(array)).all())
