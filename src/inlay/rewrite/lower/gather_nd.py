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
    indexed_axes = batch_axes + indices.shape[-1]
    indexed_shape = dims(x)[:indexed_axes]
    row_shape = dims(x)[indexed_axes:]

    # Along a batch axis, each index reads at its own position.
    batch_coordinates = np.indices(indices.shape[:-1])[:batch_axes]
    given_coordinates = np.moveaxis(indices, -1, 0)
    rows = np.ravel(np.ravel_multi_index([*batch_coordinates, *given_coordinates], indexed_shape, mode="wrap"))

    table = edit.reshape(x, [math.prod(indexed_shape), math.prod(row_shape)])
    return edit.reshape(edit.take(table, 0, rows), dims(node.outputs[0]))
