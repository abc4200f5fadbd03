"""A product of two activations with the same batch axes gets exactly one."""

import math

import onnx_ir as ir

from inlay.graph.values import dims, operands, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    left, right = operands(node)
    if rank(left) < 2 or rank(right) < 2 or _batch_sizes(left) != _batch_sizes(right):
        return None
    output_shape = dims(node.outputs[0])
    batch = math.prod(output_shape[:-2])
    # The same sizes on different axes are broadcast against each other.
    if batch != math.prod(_batch_sizes(left)):
        return None
    left = edit.reshape(left, [batch, *dims(left)[-2:]])
    right = edit.reshape(right, [batch, *dims(right)[-2:]])
    return edit.reshape(edit.op("MatMul", left, right), output_shape)


def _batch_sizes(value: ir.Value) -> list[int]:
    return [size for size in dims(value)[:-2] if size != 1]
