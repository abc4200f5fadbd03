"""Col2Im, which is PyTorch's `fold`, becomes a ConvTranspose whose kernels each have a single 1."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, dims, integers, operand
from inlay.rewrite.editor import Editor, Replacement

# Up to here one dense layer is cheaper than a group for each channel, which some NPUs have only as a repair.
_MOST_DENSE_CHANNELS = 32


def lower(node: ir.Node, edit: Editor) -> Replacement:
    block = integers(operand(node, 2))
    if block is None:
        return None
    batch, channels, *image = dims(node.outputs[0])
    axis_count = len(image)
    strides = attribute(node, "strides", [1] * axis_count)
    dilations = attribute(node, "dilations", [1] * axis_count)
    pads = attribute(node, "pads", [0] * 2 * axis_count)

    block_counts = []
    uncovered = []
    for axis in range(axis_count):
        span = (block[axis] - 1) * dilations[axis] + 1
        steps, rest = divmod(image[axis] + pads[axis] + pads[axis + axis_count] - span, strides[axis])
        block_counts.append(steps + 1)
        uncovered.append(rest)

    taps = math.prod(block)
    groups = channels if channels > _MOST_DENSE_CHANNELS else 1
    channels_per_group = channels // groups
    one_group = np.eye(channels_per_group * taps, dtype=np.float32)
    kernel = np.tile(one_group, (groups, 1)).reshape(channels * taps, channels_per_group, *block)
    blocks = edit.reshape(operand(node), [batch, channels * taps, *block_counts])
    options = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": uncovered}
    return edit.op("ConvTranspose", blocks, kernel, group=groups, **options)
