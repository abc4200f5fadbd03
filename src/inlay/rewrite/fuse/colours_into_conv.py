"""Let a convolution mix its few input channels itself, as when they are to change from BGR to RGB."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, attributes, operand, optional
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight, inner

_MOST_CHANNELS = 4


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type != "Conv" or attribute(node, "group", 1) != 1:
        return None
    mixing = inner(node.inputs[0], "Conv")
    if mixing is None or attribute(mixing, "group", 1) != 1:
        return None
    if any(window.kernel != 1 or window.stride != 1 or window.is_padded for window in windows(mixing)):
        return None
    kernel = free_weight(node.inputs[1])
    mixture = free_weight(mixing.inputs[1])
    # A bias would have to be added to the second convolution's padding too.
    if kernel is None or mixture is None or optional(mixing, 2) is not None:
        return None
    matrix = mixture.reshape(mixture.shape[:2])
    if mixture.shape[1] > _MOST_CHANNELS:
        return None
    merged = np.einsum("om...,mi->oi...", kernel, matrix)
    return edit.op("Conv", operand(mixing), merged, *node.inputs[2:], **attributes(node))
