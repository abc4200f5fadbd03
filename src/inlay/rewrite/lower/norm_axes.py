"""A norm over several axes, or over groups of channels, becomes one over a last axis, then a scale and a shift."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, axis_of, dims, has_used_outputs, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if has_used_outputs(node, 1):
        return None
    x = operand(node)
    scale = operand(node, 1)
    bias = optional(node, 2)
    shape = dims(x)

    if node.op_type in ("LayerNormalization", "RMSNormalization"):
        width = math.prod(shape[axis_of(node, -1) :])
    else:
        # An InstanceNormalization is a GroupNormalization with a group for each channel.
        channels = shape[1]
        width = math.prod(shape[1:]) // attribute(node, "num_groups", channels)
        along_channels = [channels] + [1] * (len(shape) - 2)
        scale = edit.reshape(scale, along_channels)
        bias = edit.reshape(operand(node, 2), along_channels)

    rows = edit.reshape(x, [1, math.prod(shape) // width, width])
    ones = np.ones(width, np.float32)
    epsilon = attribute(node, "epsilon", 1e-5)
    if node.op_type == "RMSNormalization":
        normed = edit.op("RMSNormalization", rows, ones, epsilon=epsilon)
    else:
        normed = edit.op("LayerNormalization", rows, ones, np.zeros_like(ones), epsilon=epsilon)

    scaled = edit.op("Mul", edit.reshape(normed, shape), scale)
    if bias is None:
        return scaled
    return edit.op("Add", scaled, bias)
