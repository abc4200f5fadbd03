"""Drop what changes nothing, and merge reshapes and transposes that follow each other."""

import numpy as np
import onnx_ir as ir

from inlay.graph.infer import draws_random_numbers, permutation
from inlay.graph.operators import RESHAPES, pad_amounts
from inlay.graph.values import (
    KEPT,
    attribute,
    both_ways,
    constant,
    dims,
    integers,
    is_float,
    is_used,
    operand,
    optional,
    privately_made_by,
    scalar,
)
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if not node.inputs or node.inputs[0] is None:
        return None
    x = operand(node)
    output = node.outputs[0]
    is_named = output.is_graph_output() or output.meta.get(KEPT)
    if (same := _unchanged(node)) is not None:
        return None if is_named and node.op_type == "Identity" else same
    if node.op_type == "Mul" and any(_is_noise(each) and scalar(other) == 0 for each, other in both_ways(node)):
        return edit.constant(np.zeros(dims(output), np.float32))
    is_plain = node.op_type == "Reshape" and bool(attribute(node, "allowzero")) == (0 in dims(output))
    if node.op_type in RESHAPES and (not is_plain or inner(x, *RESHAPES)):
        return edit.reshape(x, dims(output))
    if node.op_type == "Transpose":
        moved = [axis for axis in permutation(node) if dims(x)[axis] != 1]
        if privately_made_by(x, "Transpose") or moved == sorted(moved):
            return edit.transpose(x, permutation(node))
    return None


def _is_noise(value: ir.Value) -> bool:
    maker = value.producer()
    return maker is not None and is_float(value) and draws_random_numbers(maker)


def _unchanged(node: ir.Node) -> ir.Value | None:
    """The operand that the node's output equals."""
    x = operand(node)
    output = node.outputs[0]
    if node.op_type in _NEUTRAL:
        for tensor, other in both_ways(node)[: 2 if node.op_type in ("Add", "Mul") else 1]:
            array = constant(other)
            if array is not None and dims(tensor) == dims(output) and (array == _NEUTRAL[node.op_type]).all():
                return tensor
        return None
    if node.op_type == "Max" and len(node.inputs) == 2:  # Some models hold their masked scores above the float minimum.
        return next(
            (x for x, floor in both_ways(node) if (scalar(floor) or 0) < -1e38 and dims(x) == dims(output)), None
        )
    if dims(x) != dims(output) or x.dtype != output.dtype or any(map(is_used, node.outputs[1:])):
        return None
    is_copy = node.op_type in (*RESHAPES, "Cast", "CastLike", "Expand", "Tile", "Split")
    is_copy |= node.op_type in ("Concat", "Max", "Mean", "Min", "Sum") and len(node.inputs) == 1
    is_copy |= node.op_type == "Dropout" and (optional(node, 2) is None or scalar(optional(node, 2)) == 0)
    is_copy |= node.op_type == "Pad" and not any(map(any, pad_amounts(node) or [(1, 1)]))
    is_copy |= node.op_type == "Slice" and (optional(node, 4) is None or min(integers(optional(node, 4)) or [0]) > 0)
    return x if is_copy else None
