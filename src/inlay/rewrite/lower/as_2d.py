"""A 1-D convolution or pool becomes a 2-D one, on an image of one row."""

import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, attributes, dims, has_used_outputs, operands
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    window, *other_windows = windows(node)
    if other_windows or has_used_outputs(node, 1):
        return None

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
