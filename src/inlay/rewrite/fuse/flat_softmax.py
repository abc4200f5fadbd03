"""A Softmax between a reshape and its inverse works on the tensor as it was. Before opset 13 each had that form."""

import onnx_ir as ir

from inlay.graph.operators import RESHAPES
from inlay.graph.values import axis_of, dims, operand, privately_made_by, rank
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner

# A Softmax of more axes may have been flattened on purpose, as no NPU takes it.
_MOST_AXES = 4


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type not in RESHAPES:
        return None
    softmax = privately_made_by(operand(node), "Softmax")
    if softmax is None:
        return None
    flat = operand(softmax)
    flattening = inner(flat, *RESHAPES)
    if flattening is None or axis_of(softmax, -1) != rank(flat) - 1:
        return None
    scores = operand(flattening)
    shape = dims(node.outputs[0])
    if dims(scores) != shape or not 0 < len(shape) <= _MOST_AXES or shape[-1] != dims(flat)[-1]:
        return None
    return edit.op("Softmax", scores, axis=-1)
