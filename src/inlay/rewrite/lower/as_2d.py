"""A convolution or a pool becomes a 2-D one: a signal is an image of one row, and a clip's frames are channels."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.operators import needed_pads, windows
from inlay.graph.values import attribute, attributes, constant, dims, has_used_outputs, operand, operands, optional
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.lower import average_pool, conv_transpose, max_pool

# Every frame of the result has weights for every frame of the clip, so a long clip would take too many.
MOST_WEIGHTS = 2**24


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if has_used_outputs(node, 1):
        return None
    axis_count = len(windows(node))
    if axis_count == 1:
        return _as_one_row(node, edit)
    if axis_count == 2:
        return None
    if node.op_type == "Conv":
        return _with_frames_as_channels(node, edit) if axis_count == 3 else None
    # Each of these gives a Conv, or needs no window at all.
    others = {"AveragePool": average_pool, "ConvTranspose": conv_transpose, "MaxPool": max_pool}
    replacement: Replacement = others[node.op_type].lower(node, edit)
    return replacement


def _with_frames_as_channels(node: ir.Node, edit: Editor) -> ir.Value | None:
    x = operand(node)
    weight = constant(node.inputs[1])
    frames, *plane = windows(node)
    if weight is None:
        return None
    outputs, inputs, _, *kernel_shape = weight.shape
    banded_shape = (outputs, frames.output, inputs, frames.size, *kernel_shape)
    if math.prod(banded_shape) > MOST_WEIGHTS:
        return None
    banded = np.zeros(banded_shape, np.float32)
    for output_frame, positions in enumerate(frames.tap_positions()):
        for tap, frame in enumerate(positions):
            if 0 <= frame < frames.size:
                banded[:, output_frame, :, frame] = weight[:, :, tap]

    bias = optional(node, 2)
    if bias is not None:
        bias = edit.op("Gather", bias, np.repeat(np.arange(outputs), frames.output))
    batch, channels, _, height, width = dims(x)
    image = edit.op(
        "Conv",
        edit.reshape(x, [batch, channels * frames.size, height, width]),
        banded.reshape(outputs * frames.output, inputs * frames.size, *kernel_shape),
        bias,
        group=attribute(node, "group", 1),
        strides=[window.stride for window in plane],
        dilations=[window.dilation for window in plane],
        pads=needed_pads(plane),
    )
    return edit.reshape(image, dims(node.outputs[0]))


def _as_one_row(node: ir.Node, edit: Editor) -> ir.Value:
    (window,) = windows(node)
    # The input gets an axis of rows, and so do the weights of a convolution.
    inputs = []
    for value in operands(node)[:2]:
        first, second, length = dims(value)
        inputs.append(edit.reshape(value, [first, second, 1, length]))

    options = attributes(node) | {
        "auto_pad": None,
        "output_shape": None,
        "kernel_shape": [1, window.kernel],
        "strides": [1, window.stride],
        "dilations": [1, window.dilation],
        "pads": [0, window.before, 0, window.after],
        "output_padding": None,
    }
    output_padding = attribute(node, "output_padding")
    if output_padding:
        options["output_padding"] = [0, *output_padding]
    image = edit.op(node.op_type, *inputs, *node.inputs[2:], **options)
    return edit.reshape(image, dims(node.outputs[0]))
