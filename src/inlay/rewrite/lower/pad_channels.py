"""Pad a node's channels to the width of the chip's MACs. The zeros go into the weights of the layers around it."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import attributes, axis_of, dims, operand, rank
from inlay.rewrite.channels import channel_multiple, narrow, narrowed_from, scattered, wide_operand, widen
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    result = node.outputs[0]
    if rank(x) != 4 or rank(result) != 4:
        return None
    if node.op_type == "Concat" and axis_of(node, 0) == 1:
        return _concat(node, edit)

    # A ConvTranspose has its input channels padded first.
    if node.op_type == "ConvTranspose":
        places, width = _padded_channels(x, edit)
        weight = free_weight(node.inputs[1])
        if width > len(places) and weight is not None:
            wide = wide_operand(node, 0, edit, places, width)
            weight = scattered(weight, 0, places, width)
            return edit.op(node.op_type, wide, weight, *node.inputs[2:], **attributes(node))

    # A node that keeps the number of channels follows any padding that its input has already.
    if dims(x)[1] == dims(result)[1]:
        places, width = _padded_channels(x, edit)
    else:
        places, width = _padded_channels(result, edit)
    if width <= len(places):
        return None
    return widen(node, edit, places, width)


def _concat(node: ir.Node, edit: Editor) -> ir.Value:
    """Pad each part by itself, so that the real channels of the result have gaps between them."""
    parts = []
    all_places = []
    offset = 0
    for index in range(len(node.inputs)):
        places, width = _padded_channels(operand(node, index), edit)
        parts.append(wide_operand(node, index, edit, places, width))
        all_places.append(places + offset)
        offset += width
    return narrow(edit.concat(parts, 1), np.concatenate(all_places), edit)


def _padded_channels(value: ir.Value, edit: Editor) -> tuple[Array, int]:
    """The places of the tensor's real channels once it is padded, and the number of channels that it has then."""
    found = narrowed_from(value)
    if found is not None:
        wide, places = found
        return places, dims(wide)[1]
    channels = dims(value)[1]
    multiple = channel_multiple(edit.graph)
    return np.arange(channels), math.ceil(channels / multiple) * multiple
