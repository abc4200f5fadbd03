"""Clamp the huge or infinite constants with which a model drives a Sigmoid or a Tanh to its limit."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import unsaturated_range
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

_HUGE = 1e4
# This lies past the function's flat end by more than any logit that is added, and near enough to leave the other
# values their bits.
_DEPTH = 64.0


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Add", "Sub", "Where"):
        return None
    for index, value in enumerate(node.inputs):
        array = free_weight(value)
        if array is None:
            continue
        is_huge = np.abs(array) >= _HUGE
        if not is_huge.any():
            continue
        low, high = unsaturated_range(node.outputs[0])
        readers_saturate = max(abs(low), abs(high)) < _DEPTH / 4
        others_are_small = np.abs(array[~is_huge]).max(initial=0) < _DEPTH
        if readers_saturate and others_are_small:
            clamped = np.asarray(array.clip(-_DEPTH, _DEPTH))
            return edit.op(node.op_type, *node.inputs[:index], clamped, *node.inputs[index + 1 :])
    return None
