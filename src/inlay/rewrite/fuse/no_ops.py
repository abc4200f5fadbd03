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
    has_used_outputs,
    integers,
    is_float,
    operand,
    optional,
    optional_scalar,
    privately_made_by,
    scalar,
)
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner, operand_orders

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1}


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if optional(node, 0) is None:
        return None
    x = operand(node)
    output = node.outputs[0]

    same = _unchanged_operand(node)
    if same is not None:
        # An Identity that gives a tensor a name which must survive would only be replaced by another.
        if node.op_type == "Identity" and (output.is_graph_output() or output.meta.get(KEPT)):
            return None
        return same

    if _is_noise_times_zero(node):
        return edit.constant(np.zeros(dims(output), np.float32))
    if node.op_type in RESHAPES and (not _is_plain_reshape(node) or inner(x, *RESHAPES)):
        return edit.reshape(x, dims(output))
    if node.op_type == "Transpose":
        long_axes = [axis for axis in permutation(node) if dims(x)[axis] != 1]
        if privately_made_by(x, "Transpose") or long_axes == sorted(long_axes):
            return edit.transpose(x, permutation(node))
    return None


def _is_noise_times_zero(node: ir.Node) -> bool:
    if node.op_type != "Mul":
        return False
    for noise, factor in both_ways(node):
        producer = noise.producer()
        if producer is not None and is_float(noise) and draws_random_numbers(producer) and scalar(factor) == 0:
            return True
    return False


def _is_plain_reshape(node: ir.Node) -> bool:
    """Whether the node is a Reshape as the editor writes one: with `allowzero` just where its result is empty."""
    is_empty = 0 in dims(node.outputs[0])
    return node.op_type == "Reshape" and bool(attribute(node, "allowzero")) == is_empty


def _unchanged_operand(node: ir.Node) -> ir.Value | None:
    """The operand that the node's output equals."""
    output = node.outputs[0]
    if node.op_type in _NEUTRAL:
        for tensor, other in operand_orders(node):
            array = constant(other)
            if array is not None and dims(tensor) == dims(output) and (array == _NEUTRAL[node.op_type]).all():
                return tensor
        return None

    # Some models hold their masked scores above the float minimum.
    if node.op_type == "Max" and len(node.inputs) == 2:
        for tensor, other in both_ways(node):
            floor = scalar(other)
            if floor is not None and floor < -1e38 and dims(tensor) == dims(output):
                return tensor
        return None

    x = operand(node)
    if dims(x) == dims(output) and x.dtype == output.dtype and not has_used_outputs(node, 1) and _only_copies(node):
        return x
    return None


def _only_copies(node: ir.Node) -> bool:
    """Whether a node whose result has the shape and the type of its first input only copies that input."""
    match node.op_type:
        case "Cast" | "CastLike" | "Expand" | "Tile" | "Split":
            return True
        case "Concat" | "Max" | "Mean" | "Min" | "Sum":
            return len(node.inputs) == 1
        case "Dropout":
            training_mode = optional_scalar(node, 2, 0)
            return training_mode == 0
        case "Pad":
            amounts = pad_amounts(node)
            if not amounts:
                return False
            return all(pair == (0, 0) for pair in amounts)
        case "Slice":
            if optional(node, 4) is None:
                return True
            steps = integers(operand(node, 4))
            if not steps:
                return False
            return min(steps) > 0
    return node.op_type in RESHAPES
