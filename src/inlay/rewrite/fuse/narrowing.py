"""Carry padded channels on down, until a layer's weights can drop them at no cost in operators."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.operators import data_inputs
from inlay.graph.values import attribute, attributes, dims, operand, privately_made_by
from inlay.rewrite.channels import narrowed_from, scattered, widen, works_by_channel
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def fuse(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type in ("Gemm", "MatMul"):
        return _into_matrix(node, edit)
    found = next(filter(None, (narrowed_from(value) for _, value in data_inputs(node))), None)
    if found is None:
        return None
    wide, places = found
    weight = free_weight(node.inputs[1]) if node.op_type in ("Conv", "ConvTranspose") else None
    if weight is not None and attribute(node, "group", 1) == 1:
        weight = scattered(weight, int(node.op_type == "Conv"), places, dims(wide)[1])
        return edit.op(node.op_type, wide, weight, *node.inputs[2:], **attributes(node))
    return widen(node, edit, places, dims(wide)[1]) if works_by_channel(node) else None


def _into_matrix(node: ir.Node, edit: Editor) -> Replacement:
    """Through a flatten: each column of the matrix's input is traced back to its element of the wide tensor."""
    steps = []
    value = operand(node)
    weight = free_weight(node.inputs[1])
    while step := privately_made_by(value, "Reshape", "Transpose"):
        steps.append(step)
        value = operand(step)
    found = narrowed_from(value)
    if (
        not found
        or weight is None
        or weight.ndim != 2
        or attribute(node, "transA", 0)
        or math.prod(dims(operand(node))[:-1]) != 1
    ):
        return None
    wide, places = found
    size = math.prod(dims(wide))
    elements = np.arange(size).reshape(dims(wide))[:, places]
    for step in reversed(steps):
        elements = (
            elements.transpose(permutation(step))
            if step.op_type == "Transpose"
            else elements.reshape(dims(step.outputs[0]))
        )
    weight = scattered(weight, attribute(node, "transB", 0), elements.ravel(), size)
    flat = edit.reshape(wide, [*dims(operand(node))[:-1], size])
    return edit.op(node.op_type, flat, weight, *node.inputs[2:], **attributes(node))
