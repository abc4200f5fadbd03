"""Let a convolution do its own zero padding."""

import onnx_ir as ir

from inlay.graph.operators import pad_amounts, windows
from inlay.graph.values import attribute, attributes, operand, optional_scalar
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type != "Conv":
        return None
    pad = inner(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant":
        return None
    fill = optional_scalar(pad, 2, 0)
    amounts = pad_amounts(pad)
    # A convolution pads only with zeros, and neither the batch nor the channels.
    if fill != 0 or amounts is None or amounts[:2] != [(0, 0), (0, 0)]:
        return None

    befores = []
    afters = []
    for window, (before, after) in zip(windows(node), amounts[2:], strict=True):
        if before < 0 or after < 0:
            return None
        befores.append(window.before + before)
        afters.append(window.after + after)
    options = attributes(node) | {"auto_pad": None, "pads": befores + afters}
    return edit.op("Conv", operand(pad), *node.inputs[1:], **options)
