"""A grouped convolution becomes one for each group, or with many groups a single one with zeros between them."""

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, attributes, constant, operand, optional
from inlay.rewrite.channels import channel_multiple
from inlay.rewrite.editor import Editor, Replacement

MOST_GROUPS = 10


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    weight = constant(node.inputs[1])
    bias = optional(node, 2)
    groups = attribute(node, "group", 1)
    if weight is None or groups == 1:
        return None
    options = attributes(node) | {"group": None}
    (outputs, inputs) = (len(weight) // groups, weight.shape[1])
    if groups > MOST_GROUPS or inputs % channel_multiple(edit.graph):  # Such slices would fall to the CPU.
        dense = np.zeros((groups, outputs, groups, inputs, *weight.shape[2:]), np.float32)
        dense[range(groups), :, range(groups)] = weight.reshape(groups, outputs, *weight.shape[1:])
        return edit.op("Conv", x, dense.reshape(len(weight), groups * inputs, *weight.shape[2:]), bias, **options)
    biases = edit.split(bias, 0, [outputs] * groups) if bias else [None] * groups
    parts = zip(edit.split(x, 1, [inputs] * groups), np.split(weight, groups), biases, strict=True)
    return edit.concat([edit.op("Conv", *part, **options) for part in parts], 1)
