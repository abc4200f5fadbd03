"""Spell out ONNX Runtime's own RotaryEmbedding."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, operand, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    if attribute(node, "is_packed_batching", 0):
        return None
    _, half = dims(operand(node, 2))
    if rank(x) == 4:
        batch, _, length, head_size = dims(x)
        heads = x
        table_shape = [-1, 1, length, half]
    else:
        batch, length, width = dims(x)
        head_count = attribute(node, "num_heads", 0) or width // (2 * half)
        head_size = width // head_count
        heads = edit.reshape(x, [batch, length, head_count, head_size])
        table_shape = [-1, length, 1, half]

    positions = operand(node, 1)
    if rank(positions) < 2:
        # One number is the position of the first token.
        positions = edit.op("Add", positions, np.arange(length))
    cos = edit.op("Reshape", edit.op("Gather", operand(node, 2), positions), table_shape)
    sin = edit.op("Reshape", edit.op("Gather", operand(node, 3), positions), table_shape)

    turning = edit.slice(heads, 3, 0, 2 * half)
    if attribute(node, "interleaved", 0):
        parts = [_turned_pairs(turning, cos, sin, edit)]
    else:
        first, second = edit.split(turning, 3, [half, half])
        parts = [
            edit.op("Sub", edit.op("Mul", first, cos), edit.op("Mul", second, sin)),
            edit.op("Add", edit.op("Mul", second, cos), edit.op("Mul", first, sin)),
        ]
    if head_size > 2 * half:
        parts.append(edit.slice(heads, 3, 2 * half, head_size))
    return edit.reshape(edit.concat(parts, 3), dims(x))


def _turned_pairs(x: ir.Value, cos: ir.Value, sin: ir.Value, edit: Editor) -> ir.Value:
    """Each pair of neighbours is turned. A constant matrix swaps them, as slices with a step are slow or missing."""
    half = dims(cos)[3]
    twice = np.repeat(np.arange(half), 2)
    quarter_turn = np.kron(np.eye(half), [[0, 1], [-1, 0]])
    along = edit.op("Mul", x, edit.take(cos, 3, twice))
    across = edit.op("Mul", edit.op("MatMul", x, quarter_turn), edit.take(sin, 3, twice))
    return edit.op("Add", along, across)
