"""A dilated kernel becomes a larger one with zeros between its taps."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attributes, constant, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    weight = constant(node.inputs[1])
    if weight is None:
        return None

    spans = []
    taps = []
    for window in windows(node):
        spans.append(window.span)
        taps.append(slice(None, None, window.dilation))
    spread = np.zeros((*weight.shape[:2], *spans), np.float32)
    spread[:, :, *taps] = weight

    options = attributes(node) | {"dilations": None, "kernel_shape": spans}
    return edit.op(node.op_type, operand(node), spread, *node.inputs[2:], **options)
