"""Move a Relu or Clip up through reshapes and joins, to the layers that can compute it for free."""

import onnx_ir as ir

from inlay.graph.operators import clamp_limits
from inlay.graph.values import attributes, operand, operands, privately_made_by
from inlay.rewrite.editor import Editor, Replacement

_LAYERS = ("Conv", "Gemm")
_BETWEEN = ("Concat", "Reshape")
_DEPTH = 4


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if clamp_limits(node) is None or not privately_made_by(operand(node), *_BETWEEN):
        return None
    return _clamped(operand(node), node, edit, _DEPTH)


def _clamped(value: ir.Value, clamp: ir.Node, edit: Editor, depth: int) -> ir.Value | None:
    if privately_made_by(value, *_LAYERS):
        return edit.op(clamp.op_type, value, *clamp.inputs[1:])
    step = privately_made_by(value, *_BETWEEN)
    if step is None or not depth:
        return None
    data = operands(step)[: 1 if step.op_type == "Reshape" else None]
    parts = [_clamped(each, clamp, edit, depth - 1) for each in data]
    return edit.op(step.op_type, *parts, *step.inputs[len(data) :], **attributes(step)) if all(parts) else None
