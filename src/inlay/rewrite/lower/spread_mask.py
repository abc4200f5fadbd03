"""A mask that has one row for all the queries gets a row for each. All the layers share the larger mask."""

import onnx_ir as ir

from inlay.graph.values import both_ways, dims, rank
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    if node.op_type != "Add":
        return None
    full = dims(node.outputs[0])
    for scores, mask in both_ways(node):
        if dims(scores) != full or len(full) != 4 or rank(mask) != 4 or dims(mask)[2] == full[2]:
            continue
        batch, heads, _, keys = dims(mask)
        return edit.op("Add", scores, _expanded(mask, (batch, heads, full[2], keys), node, edit))
    return None


def _expanded(mask: ir.Value, shape: tuple[int, ...], reader: ir.Node, edit: Editor) -> ir.Value:
    """The mask in this shape, as an earlier node has made it, if one has."""
    made = [node for node in mask.consumers() if node.op_type == "Expand" and node.outputs[0].shape == shape]
    for node in edit.graph:
        if node is reader:
            break
        if node in made:
            return node.outputs[0]
    return edit.op("Expand", mask, list(shape))
