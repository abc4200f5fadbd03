"""A grouped convolution becomes one for each group, or with many groups a single one with zeros between them."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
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
    group_outputs = len(weight) // groups
    group_inputs = weight.shape[1]

    # Slices whose channels are no multiple of the chip's would fall to the CPU.
    if groups > MOST_GROUPS or group_inputs % channel_multiple(edit.graph):
        return edit.op("Conv", x, _block_diagonal(weight, groups), bias, **options)

    biases: Sequence[ir.Value | None] = [None] * groups
    if bias is not None:
        biases = edit.split(bias, 0, [group_outputs] * groups)
    inputs = edit.split(x, 1, [group_inputs] * groups)
    outputs = []
    for group_input, group_weight, group_bias in zip(inputs, np.split(weight, groups), biases, strict=True):
        outputs.append(edit.op("Conv", group_input, group_weight, group_bias, **options))
    return edit.concat(outputs, 1)


def _block_diagonal(weight: Array, groups: int) -> Array:
    """The weights of an ungrouped convolution, in which each output has zeros for the inputs of other groups."""
    outputs, group_inputs, *kernel_shape = weight.shape
    dense = np.zeros((groups, outputs // groups, groups, group_inputs, *kernel_shape), np.float32)
    for group, group_weight in enumerate(np.split(weight, groups)):
        dense[group, :, group] = group_weight
    return dense.reshape(outputs, groups * group_inputs, *kernel_shape)
