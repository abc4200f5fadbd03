"""A spelled-out norm over other axes than the last becomes one operator, between two Transposes."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import rank
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import spelled_norm


def lower(node: ir.Node, edit: Editor) -> Replacement:
    norm = spelled_norm(node)
    if norm is None:
        return None
    other_axes = [axis for axis in range(rank(norm.x)) if axis not in norm.axes]
    order = other_axes + norm.axes
    normed = norm.fused(edit.transpose(norm.x, order), edit)
    if normed is None:
        return None
    inverse_order = np.argsort(order).tolist()
    return edit.transpose(normed, inverse_order)
