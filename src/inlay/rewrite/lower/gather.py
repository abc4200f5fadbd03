"""A Gather with a few constant indices, such as `x[:, -1]`, becomes slices."""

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
    from_the_start = indices.ravel() % dims(x)[axis]
    runs = _consecutive_runs(from_the_start.tolist())
    if len(runs) > _MOST_SLICES:
        return None
    slices = [edit.slice(x, axis, run[0], run[-1] + 1) for run in runs]
    return edit.reshape(edit.concat(slices, axis), dims(node.outputs[0]))


def _consecutive_runs(indices: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for index in indices:
        if runs and index == runs[-1][-1] + 1:
            runs[-1].append(index)
        else:
            runs.append([index])
    return runs
