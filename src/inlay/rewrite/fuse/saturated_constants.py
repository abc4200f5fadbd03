"""Clamp the huge or infinite constants with which a model drives a Sigmoid or a Tanh to its limit."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import unsaturated_range
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

_HUGE = 1e4
# Past the function's flat end by more than any logit that is added, and near enough to leave the others their bits.
_DEPTH = 64.0


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Add", "Sub", "Where"):
        return None
    for index, value in enumerate(node.inputs):
        array = free_weight(value)
        if array is not None and (huge := np.abs(array) >= _HUGE).any():
            is_flat = max(map(abs, unsaturated_range(node.outputs[0]))) < _DEPTH / 4
            if is_flat and np.abs(array[~huge]).max(initial=0) < _DEPTH:
                clamped = np.asarray(array.clip(-_DEPTH, _DEPTH))
                return edit.op(node.op_type, *node.inputs[:index], clamped, *node.inputs[index + 1 :])
    return None
