"""Find the different quantities that one output joins, such as a detector's boxes and its scores."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.infer import permutation
from inlay.graph.operators import MOVES_DATA, RESHAPES, has_static_shapes
from inlay.graph.values import axis_of, dims, made_by, operand, operands

# A join of more parts than this is a sequence of one quantity.
_MOST_PARTS = 16


def joining_nodes(value: ir.Value) -> list[ir.Node]:
    """The Concat nodes that make the tensor, and those that only rearrange data between them and it."""
    node = made_by(value, "Concat", "Transpose", *RESHAPES)
    if node is None or not has_static_shapes(node):
        return []
    if node.op_type == "Concat":
        nodes = [node]
        for part in operands(node):
            nodes += joining_nodes(part)
        return nodes
    earlier = joining_nodes(operand(node))
    if not earlier:
        return []
    return [node, *earlier]


def parts_of(value: ir.Value) -> dict[ir.Value, Array]:
    """Each tensor that is joined into `value`, with a boolean array of where it lies. Empty if nothing is joined."""
    joins = set(joining_nodes(value))
    if not joins:
        return {}
    part_numbers: dict[ir.Value, int] = {}
    labels = _label_elements(value, joins, part_numbers)
    if not 1 < len(part_numbers) <= _MOST_PARTS:
        return {}

    parts = {}
    for part, number in part_numbers.items():
        if math.prod(dims(part)):
            parts[part] = labels == number
    return parts


def _label_elements(value: ir.Value, joins: set[ir.Node], part_numbers: dict[ir.Value, int]) -> Array:
    """For each element of the tensor, the number of the part that it comes from. Parts are numbered as they are met."""
    node = value.producer()
    if node is None or node not in joins:
        number = part_numbers.setdefault(value, len(part_numbers))
        return np.full(dims(value), number, np.int32)
    if node.op_type == "Concat":
        pieces = [_label_elements(part, joins, part_numbers) for part in operands(node)]
        return np.concatenate(pieces, axis_of(node, 0))
    labels = _label_elements(operand(node), joins, part_numbers)
    if node.op_type == "Transpose":
        return labels.transpose(permutation(node))
    return labels.reshape(dims(value))


def is_bounded(value: ir.Value) -> bool:
    """Whether the tensor comes from a Sigmoid or a Tanh, so that its scale is known whatever the input."""
    while node := made_by(value, "ReduceMean", "AveragePool", "GlobalAveragePool", *MOVES_DATA):
        value = operand(node)
    return made_by(value, "Sigmoid", "Tanh") is not None
