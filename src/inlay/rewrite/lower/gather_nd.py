"""A GatherND with constant indices becomes a Gather or a Slice of rows, and often no more than a reshape."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.values import attribute, constant, dims, operand
from inlay.rewrite.editor import Editor, Replacement


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    indices = constant(node.inputs[1])
    if indices is None or not indices.size:
        return None
    batch_axes = attribute(node, "batch_dims", 0)
    indexed = dims(x)[: batch_axes + indices.shape[-1]]
    places = [*np.indices(indices.shape[:-1])[:batch_axes], *np.moveaxis(indices, -1, 0)]
    rows = np.ravel(np.ravel_multi_index(places, indexed, mode="wrap"))
    table = edit.reshape(x, [math.prod(indexed), math.prod(dims(x)[len(indexed) :])])
    return edit.reshape(edit.take(table, 0, rows), dims(node.outputs[0]))
