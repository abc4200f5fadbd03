"""Any CumSum becomes a product with a triangle of ones."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, is_float, operand, scalar
from inlay.rewrite.editor import Editor, Replacement

_LONGEST = 4096


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    given_axis = scalar(node.inputs[1])
    if given_axis is None or not is_float(x):
        return None
    axis = int(given_axis)
    size = dims(x)[axis]
    if size > _LONGEST:
        return None

    # An exclusive sum leaves out the diagonal.
    triangle = np.triu(np.ones((size, size), np.float32), attribute(node, "exclusive", 0))
    if attribute(node, "reverse", 0):
        triangle = triangle.T
    sums = edit.op("MatMul", edit.move_axis(x, axis, -1), triangle)
    return edit.move_axis(sums, -1, axis)
