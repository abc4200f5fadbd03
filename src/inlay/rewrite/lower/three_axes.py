"""A product of two activations with the same batch axes gets exactly one."""

import math

import onnx_ir as ir

from inlay.graph.values import dims, operands
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    left, right = map(dims, operands(node))
    batches = {tuple(size for size in shape[:-2] if size != 1) for shape in (left, right)}
    count = math.prod(dims(node.outputs[0])[:-2])
    if min(len(left), len(right)) < 2 or len(batches) > 1 or count != math.prod(left[:-2]):
        return None
    sides = (edit.reshape(value, [count, *dims(value)[-2:]]) for value in operands(node))
    return edit.reshape(edit.op("MatMul", *sides), dims(node.outputs[0]))
