"""DepthToSpace and SpaceToDepth become slices that are joined. With the channels last, those move whole rows."""

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.operators import UNARY
from inlay.graph.values import attribute, attributes, dims, operand, operands, privately_made_by
from inlay.rewrite.editor import Editor, Replacement

_TO_LAST = [0, 2, 3, 1]
_TO_FIRST = [0, 3, 1, 2]


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    block = attribute(node, "blocksize")
    if block is None:
        return None
    is_crd = attribute(node, "mode") == "CRD"
    if node.op_type == "SpaceToDepth":
        # Only an opset that Inlay leaves on the CPU gives this operator a mode.
        return None if is_crd else _to_depth(x, block, edit)
    if is_crd:
        # "CRD" has the pixels of a block side by side among the channels, and "DCR" the channels of a pixel.
        order = np.arange(dims(x)[1]).reshape(-1, block * block).T.ravel()
        x = _with_channels_in(order, x, edit)
    return _to_space(x, block, edit)


def _to_space(x: ir.Value, block: int, edit: Editor) -> ir.Value:
    """Each part of the channels holds one of the rows that an input's row becomes."""
    batch, channels, height, width = dims(x)
    part_size = channels // block
    rows = []
    for part in edit.split(x, 1, [part_size] * block):
        rows.append(edit.reshape(edit.transpose(part, _TO_LAST), [1, batch * height, width, part_size]))
    image = edit.reshape(edit.concat(rows, 2), [batch, height * block, width * block, part_size // block])
    return edit.transpose(image, _TO_FIRST)


def _to_depth(x: ir.Value, block: int, edit: Editor) -> ir.Value:
    batch, channels, height, width = dims(x)
    joined_rows = edit.reshape(edit.transpose(x, _TO_LAST), [batch, height // block, width, block * channels])
    rows = edit.split(joined_rows, 2, [width // block] * block)
    return edit.transpose(edit.concat(rows, 3), _TO_FIRST)


def _with_channels_in(order: Array, x: ir.Value, edit: Editor) -> ir.Value:
    """The layer that makes the tensor can make it in any order for nothing. Failing that, one more layer does."""
    if (np.diff(order) == 1).all():
        return x
    activation = privately_made_by(x, *UNARY)
    if activation is not None:
        earlier = _with_channels_in(order, operand(activation), edit)
        return edit.op(activation.op_type, earlier, *activation.inputs[1:], **attributes(activation))
    layer = privately_made_by(x, "Conv")
    if layer is not None and attribute(layer, "group", 1) == 1:
        image, *parameters = operands(layer)
        if all(value.const_value is not None for value in parameters):
            reordered = [edit.op("Gather", value, order) for value in parameters]
            return edit.op("Conv", image, *reordered, **attributes(layer))
    return edit.op("Conv", x, np.eye(len(order))[order, :, None, None])
