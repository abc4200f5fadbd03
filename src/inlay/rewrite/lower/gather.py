"""A Gather with a few constant indices, such as `x[:, -1]`, becomes slices."""

import itertools

import onnx_ir as ir

from inlay.graph.values import axis_of, constant, dims, operand
from inlay.rewrite.editor import Editor, Replacement

_MOST_SLICES = 8


def lower(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    indices = constant(node.inputs[1])
    if indices is None or not indices.size:
        return None
    axis = axis_of(node, 0)
    picks = enumerate((indices.ravel() % dims(x)[axis]).tolist())
    runs = [[index for _, index in run] for _, run in itertools.groupby(picks, key=lambda pick: pick[1] - pick[0])]
    if len(runs) > _MOST_SLICES:
        return None
    slices = [edit.slice(x, axis, run[0], run[-1] + 1) for run in runs]
    return edit.reshape(edit.concat(slices, axis), dims(node.outputs[0]))
