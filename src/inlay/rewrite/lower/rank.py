"""Merge axes that an operator treats alike, until its rank is one that the NPU takes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.operators import BROADCASTS, REDUCTIONS, RESHAPES, UNARY, data_inputs, pad_amounts, slice_spans
from inlay.graph.values import (
    attributes,
    axis_of,
    dims,
    operand,
    operands,
    optional,
    rank,
    reduced_axes,
    results,
    scalar,
)
from inlay.rewrite.editor import Editor, Operand, Replacement
from inlay.rewrite.patterns import inner

# Some operators take five axes, and all take four.
MOST_AXES = 4
# These operators work along one axis, and this is its default.
_DEFAULT_AXIS = {
    **dict.fromkeys(("Concat", "Gather", "Split", "ArgMax", "ArgMin"), 0),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization", "TopK"), -1),
}
# These give the same result if they reduce one axis after another.
_SEPARABLE_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def lower(node: ir.Node, edit: Editor) -> Replacement:
    """The result is reshaped back. If its reader is lowered too, that reshape cancels against the reader's own."""
    if node.op_type in RESHAPES:
        if inner(operand(node), *RESHAPES) is None:
            return None
        return edit.reshape(operand(node), dims(node.outputs[0]))

    values = _with_fewer_axes(node, edit)
    if values is None:
        return None
    if isinstance(values, ir.Value):
        values = [values]
    return [edit.reshape(new, dims(old)) for old, new in zip(results(node), values, strict=True)]


def _with_fewer_axes(node: ir.Node, edit: Editor) -> ir.Value | Sequence[ir.Value] | None:
    """The node's results, with their elements in the right order but in any shape."""
    match node.op_type:
        case "Expand" | "Tile":
            return _repeated(operand(node), dims(node.outputs[0]), edit)
        case "LayerNormalization" | "RMSNormalization":
            return _norm(node, edit)
        case "CumSum":
            return _cumsum(node, edit)
        case "MatMul":
            return _matmul(node, edit)
        case "Pad":
            return _pad(node, edit)
        case "Slice":
            return _slice(node, edit)
        case "Transpose":
            return _transpose(node, edit)
    if node.op_type in UNARY or node.op_type in BROADCASTS:
        return _elementwise(node, edit)
    if node.op_type in _DEFAULT_AXIS:
        return _along_one_axis(node, edit)
    if node.op_type in REDUCTIONS:
        return _reduce(node, edit)
    return None


def _runs(axes: Sequence[int], kinds: Sequence[object]) -> list[list[int]]:
    """The axes, in groups of neighbours that are of the same kind. `kinds` has an entry for every axis."""
    runs: list[list[int]] = []
    for axis in axes:
        if runs and kinds[axis] == kinds[runs[-1][-1]]:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _merged(shape: Sequence[int], runs: list[list[int]]) -> list[int]:
    """The shape in which each run of axes is one axis."""
    merged = []
    for run in runs:
        merged.append(math.prod(shape[axis] for axis in run))
    return merged


def _aligned(value: ir.Value, axis_count: int) -> list[int]:
    """The tensor's shape, with the axes of size 1 in front that broadcasting would give it."""
    return [1] * (axis_count - rank(value)) + list(dims(value))


def _around(shape: Sequence[int], axis: int) -> list[int]:
    """A shape of three axes: all before this one, this one, and all after it."""
    return [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]


def _on_axis(value: ir.Value, axis: int, edit: Editor, op_type: str, *settings: Operand, **options: Any) -> ir.Value:
    """Apply an operator to the tensor as three axes, with `axis` in the middle. Only that one may change its size."""
    shape = list(dims(value))
    result = edit.op(op_type, edit.reshape(value, _around(shape, axis)), *settings, **options)
    other_elements = math.prod(shape) // shape[axis]
    shape[axis] = math.prod(dims(result)) // other_elements
    return edit.reshape(result, shape)


def _repeated(value: ir.Value, shape: Sequence[int], edit: Editor) -> ir.Value:
    """The tensor, tiled along one axis after another until it has this shape."""
    value = edit.reshape(value, _aligned(value, len(shape)))
    for axis, size in enumerate(shape):
        times = size // dims(value)[axis]
        if times > 1:
            value = _on_axis(value, axis, edit, "Tile", [1, times, 1])
    return value


def _elementwise(node: ir.Node, edit: Editor) -> ir.Value:
    # A scalar is treated as a vector of one element.
    output_shape = dims(node.outputs[0]) or (1,)
    values = [value for _, value in data_inputs(node)]
    shapes = [_aligned(value, len(output_shape)) for value in values]

    settings = node.inputs[len(values) :]

    # In the shape that its operands were made in, the node keeps their layout, and can fuse with a layer.
    source = inner(values[0], *RESHAPES)
    is_broadcast = any(shape != list(output_shape) for shape in shapes)
    if source is not None and not is_broadcast and 0 < rank(operand(source)) <= MOST_AXES < len(output_shape):
        inputs = [edit.reshape(value, dims(operand(source))) for value in values]
        return edit.op(node.op_type, *inputs, *settings, **attributes(node))

    # Neighbouring axes can be merged if the same operands are broadcast along them.
    broadcast_operands = []
    for axis in range(len(output_shape)):
        broadcast_operands.append([shape[axis] == 1 for shape in shapes])
    long_axes = [axis for axis, size in enumerate(output_shape) if size != 1]
    runs = _runs(long_axes or [0], broadcast_operands)

    inputs = []
    for value, shape in zip(values, shapes, strict=True):
        if len(runs) <= MOST_AXES:
            inputs.append(edit.reshape(value, _merged(shape, runs)))
        else:
            # The operands broadcast in too many directions, so each is repeated to the full size first.
            full = _repeated(value, output_shape, edit)
            inputs.append(edit.reshape(full, [math.prod(output_shape)]))
    return edit.op(node.op_type, *inputs, *settings, **attributes(node))


def _along_one_axis(node: ir.Node, edit: Editor) -> Sequence[ir.Value]:
    axis = axis_of(node, _DEFAULT_AXIS[node.op_type])
    is_last_axis = axis == rank(operand(node)) - 1
    if node.op_type == "Concat":
        data = operands(node)
    else:
        data = [operand(node)]

    inputs = list(node.inputs)
    for index, value in enumerate(data):
        shape = _around(dims(value), axis)
        if is_last_axis:
            shape = shape[:2]
        inputs[index] = edit.reshape(value, shape)
    if node.op_type == "Gather":
        indices = operand(node, 1)
        inputs[1] = edit.reshape(indices, [math.prod(dims(indices))])

    options = attributes(node) | {"axis": 1}
    return edit.multi_op(node.op_type, len(results(node)), *inputs, **options)


def _cumsum(node: ir.Node, edit: Editor) -> ir.Value | None:
    x = operand(node)
    axis = scalar(node.inputs[1])
    if axis is None:
        return None
    return _on_axis(x, int(axis) % rank(x), edit, "CumSum", 1, **attributes(node))


def _norm(node: ir.Node, edit: Editor) -> ir.Value | None:
    x, *parameters = operands(node)
    if axis_of(node, -1) != rank(x) - 1 or len(results(node)) > 1:
        return None
    if any(rank(parameter) > 1 for parameter in parameters):
        return None
    rows = edit.reshape(x, [1, math.prod(dims(x)[:-1]), dims(x)[-1]])
    options = attributes(node) | {"axis": -1}
    return edit.op(node.op_type, rows, *node.inputs[1:], **options)


def _reduce(node: ir.Node, edit: Editor) -> ir.Value | None:
    value = operand(node)
    shape = dims(value)
    axes = reduced_axes(node)
    if not axes:
        return None

    # An axis of size 1 is dropped, unless it is reduced.
    is_reduced = [axis in axes for axis in range(len(shape))]
    remaining = [axis for axis, size in enumerate(shape) if size != 1 or is_reduced[axis]]
    runs = _runs(remaining, is_reduced)
    value = edit.reshape(value, _merged(shape, runs))
    reduced_runs = [index for index, run in enumerate(runs) if is_reduced[run[0]]]
    if len(runs) <= MOST_AXES:
        return edit.op(node.op_type, value, reduced_runs, keepdims=1)

    if node.op_type not in _SEPARABLE_REDUCTIONS:
        return None
    for axis in reduced_runs:
        value = _on_axis(value, axis, edit, node.op_type, [1], keepdims=1)
    return value


def _transpose(node: ir.Node, edit: Editor) -> ir.Value:
    """One Transpose of merged axes, or several in a row if too many axes would be left."""
    value = operand(node)
    shape = dims(value)
    current = [axis for axis in range(len(shape)) if shape[axis] != 1]
    wanted = [axis for axis in permutation(node) if shape[axis] != 1]
    while current != wanted:
        runs = _runs_that_move_together(current, wanted)
        if len(runs) <= MOST_AXES:
            reordered = sorted(runs, key=lambda run: wanted.index(run[0]))
        else:
            runs, reordered = _move_next_run(current, wanted, runs)

        order = [runs.index(run) for run in reordered]
        value = edit.transpose(edit.reshape(value, _merged(shape, runs)), order)
        current = []
        for run in reordered:
            current += run
    return value


def _runs_that_move_together(current: list[int], wanted: list[int]) -> list[list[int]]:
    """The axes, in runs that are neighbours in both orders."""
    runs: list[list[int]] = []
    for axis in current:
        if runs and wanted.index(axis) == wanted.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


def _move_next_run(
    current: list[int], wanted: list[int], runs: list[list[int]]
) -> tuple[list[list[int]], list[list[int]]]:
    """At most four groups of axes, before and after the step that brings one more run to its place."""
    in_place = 0
    while current[in_place] == wanted[in_place]:
        in_place += 1
    runs_by_first_axis = {run[0]: run for run in runs}
    moved = runs_by_first_axis[wanted[in_place]]
    start = current.index(moved[0])

    head = current[:in_place]
    skipped = current[in_place:start]
    tail = current[start + len(moved) :]
    before = [group for group in (head, skipped, moved, tail) if group]
    after = [group for group in (head, moved, skipped, tail) if group]
    return before, after


def _slice(node: ir.Node, edit: Editor) -> ir.Value | None:
    value = operand(node)
    spans = slice_spans(node)
    if spans is None:
        return None
    for axis, span in spans.items():
        stop = span.stop
        if stop < 0:
            # The span runs backwards through the first element, and ONNX would count a stop of -1 from the end.
            stop = -(2**62)
        value = _on_axis(value, axis, edit, "Slice", [span.start], [stop], [1], [span.step])
    return value


def _pad(node: ir.Node, edit: Editor) -> ir.Value | None:
    value = operand(node)
    amounts = pad_amounts(node)
    if amounts is None:
        return None
    fill = optional(node, 2)
    for axis, (before, after) in enumerate(amounts):
        if before or after:
            value = _on_axis(value, axis, edit, "Pad", [0, before, 0, 0, after, 0], fill, **attributes(node))
    return value


def _matmul(node: ir.Node, edit: Editor) -> ir.Value:
    left, right = operands(node)
    if rank(right) <= 2:
        rows = edit.reshape(left, [math.prod(dims(left)[:-1]), dims(left)[-1]])
        matrix = edit.reshape(right, [dims(right)[0], math.prod(dims(right)[1:])])
        return edit.op("MatMul", rows, matrix)

    left = edit.reshape(left, _aligned(left, max(rank(left), 2)))
    batch_shape = np.broadcast_shapes(dims(left)[:-2], dims(right)[:-2])
    sides = []
    for value in (left, right):
        matrix_shape = dims(value)[-2:]
        full = _repeated(value, (*batch_shape, *matrix_shape), edit)
        sides.append(edit.reshape(full, [math.prod(batch_shape), *matrix_shape]))
    return edit.op("MatMul", *sides)
