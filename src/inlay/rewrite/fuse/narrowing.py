"""Carry padded channels on down, until a layer's weights can drop them at no cost in operators."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.infer import permutation
from inlay.graph.operators import data_inputs
from inlay.graph.values import attribute, attributes, dims, operand, privately_made_by
from inlay.rewrite.channels import narrowed_from, scattered, widen, works_by_channel
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type in ("Gemm", "MatMul"):
        return _into_matrix(node, edit)
    for _, value in data_inputs(node):
        found = narrowed_from(value)
        if found is not None:
            wide, places = found
            return _on_wide_input(node, wide, places, edit)
    return None


def _on_wide_input(node: ir.Node, wide: ir.Value, places: Array, edit: Editor) -> Replacement:
    width = dims(wide)[1]
    # An ungrouped convolution ignores the extra channels if its weights for them are zeros.
    if node.op_type in ("Conv", "ConvTranspose") and attribute(node, "group", 1) == 1:
        weight = free_weight(node.inputs[1])
        if weight is not None:
            input_axis = 1 if node.op_type == "Conv" else 0
            weight = scattered(weight, input_axis, places, width)
            return edit.op(node.op_type, wide, weight, *node.inputs[2:], **attributes(node))
    if works_by_channel(node):
        return widen(node, edit, places, width)
    return None


def _into_matrix(node: ir.Node, edit: Editor) -> Replacement:
    """Drop the channels in the weights after a flatten. Each column is traced to its element of the wide tensor."""
    weight = free_weight(node.inputs[1])
    if weight is None or weight.ndim != 2 or attribute(node, "transA", 0):
        return None
    leading_sizes = dims(operand(node))[:-1]
    if math.prod(leading_sizes) != 1:
        return None

    steps = []
    value = operand(node)
    while step := privately_made_by(value, "Reshape", "Transpose"):
        steps.append(step)
        value = operand(step)
    found = narrowed_from(value)
    if found is None:
        return None

    wide, places = found
    size = math.prod(dims(wide))
    elements = np.arange(size).reshape(dims(wide))[:, places]
    for step in reversed(steps):
        if step.op_type == "Transpose":
            elements = elements.transpose(permutation(step))
        else:
            elements = elements.reshape(dims(step.outputs[0]))

    # The weights have their inputs on axis 0, or on axis 1 if they are transposed.
    input_axis = attribute(node, "transB", 0)
    weight = scattered(weight, input_axis, elements.ravel(), size)
    flat = edit.reshape(wide, [*leading_sizes, size])
    return edit.op(node.op_type, flat, weight, *node.inputs[2:], **attributes(node))
