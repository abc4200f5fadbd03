"""Let a convolution do its own zero padding."""

import onnx_ir as ir

from inlay.graph.operators import pad_amounts, windows
from inlay.graph.values import attribute, attributes, operand, optional, scalar
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    pad = inner(node.inputs[0], "Pad") if node.op_type == "Conv" else None
    amounts = pad_amounts(pad) if pad and attribute(pad, "mode", "constant") == "constant" else None
    if not pad or not amounts or (optional(pad, 2) is not None and scalar(optional(pad, 2)) != 0):
        return None
    if any(map(any, amounts[:2])) or min(map(min, amounts)) < 0:
        return None
    pairs = list(zip(windows(node), amounts[2:], strict=True))
    pads = [window.before + extra[0] for window, extra in pairs] + [window.after + extra[1] for window, extra in pairs]
    return edit.op("Conv", operand(pad), *node.inputs[1:], **{**attributes(node), "auto_pad": None, "pads": pads})
