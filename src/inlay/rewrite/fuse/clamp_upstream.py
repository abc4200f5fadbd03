"""Move a Relu or Clip up through reshapes and joins, to the layers that can compute it for free."""

import onnx_ir as ir

from inlay.graph.operators import clamp_limits, data_inputs
from inlay.graph.values import attributes, operand, privately_made_by
from inlay.rewrite.editor import Editor, Replacement

_LAYERS = ("Conv", "Gemm")
_BETWEEN = ("Concat", "Reshape")
_DEPTH = 4


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if clamp_limits(node) is None or not privately_made_by(operand(node), *_BETWEEN):
        return None
    return _clamped(operand(node), node, edit, _DEPTH)


def _clamped(value: ir.Value, clamp: ir.Node, edit: Editor, depth: int) -> ir.Value | None:
    """The tensor, with the clamp applied just after the layers that make it. None if some part has no such layer."""
    if privately_made_by(value, *_LAYERS):
        return edit.op(clamp.op_type, value, *clamp.inputs[1:])
    producer = privately_made_by(value, *_BETWEEN)
    if producer is None or not depth:
        return None

    inputs = list(producer.inputs)
    is_complete = True
    for index, part in data_inputs(producer):
        inputs[index] = _clamped(part, clamp, edit, depth - 1)
        if inputs[index] is None:
            is_complete = False
    if not is_complete:
        return None
    return edit.op(producer.op_type, *inputs, **attributes(producer))
