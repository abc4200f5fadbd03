"""Pad a node's channels to the width of the chip's MACs. The zeros go into the weights of the layers around it."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.values import attributes, axis_of, dims, operand, rank
from inlay.rewrite.channels import channel_multiple, narrow, narrowed_from, scattered, wide_operand, widen
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import free_weight


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if any(rank(value) != 4 for value in (operand(node), node.outputs[0])):
        return None
    multiple = channel_multiple(edit.graph)

    def padded(value: ir.Value) -> tuple[Array, int]:
        if found := narrowed_from(value):
            return found[1], dims(found[0])[1]
        return np.arange(dims(value)[1]), -(-dims(value)[1] // multiple) * multiple

    if node.op_type == "Concat" and axis_of(node, 0) == 1:
        parts = list[ir.Value]()
        places = list[Array]()
        for index in range(len(node.inputs)):
            own, width = padded(operand(node, index))
            places.append(own + sum(dims(part)[1] for part in parts))
            parts.append(wide_operand(node, index, edit, own, width))
        return narrow(edit.concat(parts, 1), np.concatenate(places), edit)
    if node.op_type == "ConvTranspose":
        own, width = padded(operand(node))
        if width > len(own) and (weight := free_weight(node.inputs[1])) is not None:
            inputs = wide_operand(node, 0, edit, own, width), scattered(weight, 0, own, width), *node.inputs[2:]
            return edit.op(node.op_type, *inputs, **attributes(node))
    own, width = padded(operand(node) if dims(operand(node))[1] == dims(node.outputs[0])[1] else node.outputs[0])
    return widen(node, edit, own, width) if width > len(own) else None
