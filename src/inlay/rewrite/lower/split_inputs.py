"""A convolution over too many channels becomes two, over half of them each."""

import onnx_ir as ir

from inlay.graph.operators import is_depthwise
from inlay.graph.values import attribute, attributes, dims, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    weight = operand(node, 1)
    bias = optional(node, 2)
    sizes = [dims(x)[1] // 2, dims(x)[1] - dims(x)[1] // 2]
    if not sizes[0] or (attribute(node, "group", 1) > 1 and not is_depthwise(node)):
        return None
    if attribute(node, "group", 1) > 1:
        biases = edit.split(bias, 0, sizes) if bias else [None, None]
        parts = zip(edit.split(x, 1, sizes), edit.split(weight, 0, sizes), biases, strict=True)
        return edit.concat(
            [edit.op("Conv", *part, **attributes(node) | {"group": dims(part[0])[1]}) for part in parts], 1
        )
    halves = zip(
        edit.split(x, 1, sizes), edit.split(weight, int(node.op_type == "Conv"), sizes), (bias, None), strict=True
    )
    return edit.op("Add", *(edit.op(node.op_type, *half, **attributes(node)) for half in halves))
