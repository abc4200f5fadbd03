"""Find the float tensors that hold whole numbers for any input: counts, positions, class ids and masks."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import MOVES_DATA, data_inputs
from inlay.graph.values import constant, is_float, name_of, operands

_KEEP_THEM = MOVES_DATA | {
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
    found: set[str] = set()

    def is_whole(value: ir.Value) -> bool:
        array = constant(value)
        if array is not None and is_float(value):
            return bool(np.abs(array).max(initial=0) < 2**11 and (array == np.rint(array)).all())
        return value.name in found or (value.dtype is not None and not value.dtype.is_floating_point())

    for node in graph:
        keeps = node.op_type in _KEEP_THEM and all(is_whole(value) for _, value in data_inputs(node))
        keeps |= node.op_type == "Clip" and all(map(is_whole, operands(node)))
        if keeps or node.op_type in ("Ceil", "Floor", "Round"):
            found.update(name_of(value) for value in node.outputs if is_float(value))
    return found
