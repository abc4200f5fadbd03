"""A 1-D convolution or pool becomes a 2-D one, on an image of one row."""

import onnx_ir as ir

from inlay.graph.operators import windows
from inlay.graph.values import attribute, attributes, dims, is_used, operands
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    axis, *others = windows(node)
    if others or any(map(is_used, node.outputs[1:])):
        return None
    x, *weights = (edit.reshape(value, [*dims(value)[:2], 1, dims(value)[2]]) for value in operands(node)[:2])
    options = attributes(node) | {
        "auto_pad": None,
        "output_shape": None,
        "kernel_shape": [1, axis.kernel],
        "strides": [1, axis.stride],
        "dilations": [1, axis.dilation],
        "pads": [0, axis.before, 0, axis.after],
        "output_padding": [0, *extra] if (extra := attribute(node, "output_padding")) else None,
    }
    return edit.reshape(edit.op(node.op_type, x, *weights, *node.inputs[2:], **options), dims(node.outputs[0]))
