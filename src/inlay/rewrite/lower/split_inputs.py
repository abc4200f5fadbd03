"""A convolution over too many channels becomes two, over half of them each."""

from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.operators import is_depthwise
from inlay.graph.values import attribute, attributes, dims, operand, optional
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    channels = dims(operand(node))[1]
    if channels < 2:
        return None
    sizes = [channels // 2, channels - channels // 2]
    if attribute(node, "group", 1) <= 1:
        return _sum_of_halves(node, sizes, edit)
    if is_depthwise(node):
        return _halves_side_by_side(node, sizes, edit)
    return None


def _sum_of_halves(node: ir.Node, sizes: list[int], edit: Editor) -> ir.Value:
    """Each output channel reads all the inputs, so the two results are added. The first has the bias."""
    input_axis = 1 if node.op_type == "Conv" else 0
    inputs = edit.split(operand(node), 1, sizes)
    weights = edit.split(operand(node, 1), input_axis, sizes)
    first = edit.op(node.op_type, inputs[0], weights[0], optional(node, 2), **attributes(node))
    second = edit.op(node.op_type, inputs[1], weights[1], None, **attributes(node))
    return edit.op("Add", first, second)


def _halves_side_by_side(node: ir.Node, sizes: list[int], edit: Editor) -> ir.Value:
    """Each output channel reads only its own input, so the two results are joined."""
    biases: Sequence[ir.Value | None] = [None, None]
    if optional(node, 2) is not None:
        biases = edit.split(operand(node, 2), 0, sizes)
    inputs = edit.split(operand(node), 1, sizes)
    weights = edit.split(operand(node, 1), 0, sizes)

    halves = []
    for x, weight, bias, size in zip(inputs, weights, biases, sizes, strict=True):
        options = attributes(node) | {"group": size}
        halves.append(edit.op("Conv", x, weight, bias, **options))
    return edit.concat(halves, 1)
