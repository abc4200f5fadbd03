"""BatchNormalization becomes a Mul and an Add, which a convolution before it then takes in."""

import onnx_ir as ir

from inlay.graph.values import attribute, dims, has_used_outputs, operands, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if attribute(node, "training_mode", 0) or has_used_outputs(node, 1):
        return None
    x, scale, bias, mean, variance = operands(node)
    deviation = edit.op("Sqrt", edit.op("Add", variance, attribute(node, "epsilon", 1e-5)))
    factor = edit.op("Div", scale, deviation)
    shift = edit.op("Sub", bias, edit.op("Mul", mean, factor))
    shape = [dims(scale)[0]] + [1] * (rank(x) - 2)
    scaled = edit.op("Mul", x, edit.reshape(factor, shape))
    return edit.op("Add", scaled, edit.reshape(shift, shape))
