"""Move a constant factor up through reshapes and products, as far as weights that can hold it. Attention has one."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attributes, both_ways, dims, is_float, operand, optional, privately_made_by, scalar
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight

_DEPTH = 8


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Mul", "Div") or not is_float(node.outputs[0]):
        return None
    for x, other in both_ways(node)[: 2 if node.op_type == "Mul" else 1]:
        number = scalar(other)
        if number and math.isfinite(number) and dims(x) == dims(node.outputs[0]):
            return _scaled(x, number if node.op_type == "Mul" else 1 / number, edit, _DEPTH)
    return None


def _scaled(value: ir.Value, number: float, edit: Editor, depth: int) -> ir.Value | None:
    if (weight := free_weight(value)) is not None:
        return edit.constant(np.asarray(weight * np.float32(number)))
    node = privately_made_by(value, "Reshape", "Transpose", "MatMul", "Gemm", "Add")
    if node is None or not depth:
        return None
    inputs = list(node.inputs)
    # Either side of a product can take the factor; every term of a sum must.
    terms = [[0, 1]] if node.op_type == "Add" else [[1, 2], [0, 2]] if node.op_type in ("MatMul", "Gemm") else [[0]]
    for indices in terms:
        scaled = {i: _scaled(operand(node, i), number, edit, depth - 1) for i in indices if optional(node, i)}
        if all(scaled.values()):
            return edit.op(node.op_type, *(scaled.get(i, each) for i, each in enumerate(inputs)), **attributes(node))
    return None
