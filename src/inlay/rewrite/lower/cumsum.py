"""Any CumSum becomes a product with a triangle of ones."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, is_float, operand, scalar
from inlay.rewrite.editor import Editor, Replacement

_LONGEST = 4096


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    axis = scalar(node.inputs[1])
    if axis is None or not is_float(x) or (size := dims(x)[int(axis)]) > _LONGEST:
        return None
    triangle = np.triu(np.ones((size, size), np.float32), attribute(node, "exclusive", 0))
    product = edit.op(
        "MatMul", edit.move_axis(x, int(axis), -1), triangle.T if attribute(node, "reverse", 0) else triangle
    )
    return edit.move_axis(product, -1, int(axis))
