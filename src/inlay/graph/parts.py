"""Find the different quantities that one output joins, such as a detector's boxes and its scores."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.infer import permutation
from inlay.graph.operators import MOVES_DATA, RESHAPES, has_static_shapes
from inlay.graph.values import axis_of, dims, made_by, operand, operands

_MOST_PARTS = 16  # A join of more is a sequence of one quantity.


def joining_nodes(value: ir.Value) -> list[ir.Node]:
    """The Concat nodes that make the tensor, and those that only rearrange data between them and it."""
    node = made_by(value, "Concat", "Transpose", *RESHAPES)
    if node is None or not has_static_shapes(node):
        return []
    if node.op_type == "Concat":
        return [node, *(each for joined in operands(node) for each in joining_nodes(joined))]
    earlier = joining_nodes(operand(node))
    return [node, *earlier] if earlier else []


def parts_of(value: ir.Value) -> dict[ir.Value, Array]:
    """Each tensor that is joined into `value`, with a boolean array of where it lies. Empty if nothing is joined."""
    joins = set(joining_nodes(value))
    sources: dict[ir.Value, int] = {}

    def labels(tensor: ir.Value) -> Array:
        node = tensor.producer()
        if node is None or node not in joins:
            return np.full(dims(tensor), sources.setdefault(tensor, len(sources)), np.int32)
        if node.op_type == "Concat":
            return np.concatenate(list(map(labels, operands(node))), axis_of(node, 0))
        moved = labels(operand(node))
        return moved.transpose(permutation(node)) if node.op_type == "Transpose" else moved.reshape(dims(tensor))

    where = labels(value) if joins else None
    if where is None or not 1 < len(sources) <= _MOST_PARTS:
        return {}
    return {source: where == label for source, label in sources.items() if math.prod(dims(source))}


def is_squashed(value: ir.Value) -> bool:
    """Whether the tensor comes from a Sigmoid or a Tanh, so that its scale is known whatever the input."""
    while node := made_by(value, "ReduceMean", "AveragePool", "GlobalAveragePool", *MOVES_DATA):
        value = operand(node)
    return made_by(value, "Sigmoid", "Tanh") is not None
