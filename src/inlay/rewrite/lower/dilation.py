"""A dilated kernel becomes a larger one with zeros between its taps."""

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attributes, constant, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    weight = constant(node.inputs[1])
    axes = windows(node)
    if weight is None:
        return None
    spread = np.zeros((*weight.shape[:2], *(axis.span for axis in axes)), np.float32)
    spread[tuple(slice(None, None, step) for step in (1, 1, *(axis.dilation for axis in axes)))] = weight
    options = {**attributes(node), "dilations": None, "kernel_shape": spread.shape[2:]}
    return edit.op(node.op_type, operand(node), spread, *node.inputs[2:], **options)
