"""Move a constant factor up through reshapes and products, as far as weights that can hold it. Attention has one."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attributes, dims, is_float, operand, optional, privately_made_by, scalar
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight, operand_orders

_DEPTH = 8
# For each operator, these are the sets of inputs that can take a factor in place of its result, the best first.
# Either side of a product can take it, together with the bias. Every term of a sum must.
_INPUTS_TO_SCALE: dict[str, list[tuple[int, ...]]] = {
    "Reshape": [(0,)],
    "Transpose": [(0,)],
    "MatMul": [(1,), (0,)],
    "Gemm": [(1, 2), (0, 2)],
    "Add": [(0, 1)],
}


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in ("Mul", "Div") or not is_float(node.outputs[0]):
        return None
    for x, other in operand_orders(node):
        factor = scalar(other)
        if not factor or not math.isfinite(factor) or dims(x) != dims(node.outputs[0]):
            continue
        if node.op_type == "Div":
            factor = 1 / factor
        return _scaled(x, factor, edit, _DEPTH)
    return None


def _scaled(value: ir.Value, factor: float, edit: Editor, depth: int) -> ir.Value | None:
    """The tensor times the factor, which goes into weights. None if there are none within reach."""
    weight = free_weight(value)
    if weight is not None:
        return edit.constant(np.asarray(weight * np.float32(factor)))
    node = privately_made_by(value, *_INPUTS_TO_SCALE)
    if node is None or not depth:
        return None

    for indices in _INPUTS_TO_SCALE[node.op_type]:
        inputs = list(node.inputs)
        is_complete = True
        for index in indices:
            if optional(node, index) is None:
                continue
            inputs[index] = _scaled(operand(node, index), factor, edit, depth - 1)
            if inputs[index] is None:
                is_complete = False
        if is_complete:
            return edit.op(node.op_type, *inputs, **attributes(node))
    return None
