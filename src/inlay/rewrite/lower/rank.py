"""Merge axes that an operator treats alike, until its rank is one that the NPU takes."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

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
from inlay.rewrite.editor import Editor, Replacement
from inlay.rewrite.patterns import inner

MOST_AXES = 4  # Some operators take five, and all take four.
_ALONG_ONE_AXIS = {
    **dict.fromkeys(("Concat", "Gather", "Split", "ArgMax", "ArgMin"), 0),
    **dict.fromkeys(("Softmax", "LogSoftmax", "LpNormalization", "TopK"), -1),
}


def lower(node: ir.Node, edit: Editor) -> Replacement:
    """The result is reshaped back. If its reader is lowered too, that reshape cancels against the reader's own."""
    if node.op_type in RESHAPES:
        return _reshape(node, edit)
    how = _BY_OPERATOR.get(node.op_type)
    how = how or (_elementwise if node.op_type in UNARY | BROADCASTS else None)
    how = how or (
        _along_one_axis if node.op_type in _ALONG_ONE_AXIS else _reduce if node.op_type in REDUCTIONS else None
    )
    values = how(node, edit) if how else None
    if values is None:
        return None
    listed = [values] if isinstance(values, ir.Value) else values
    return [new and edit.reshape(new, dims(old)) for old, new in zip(results(node), listed, strict=True)]


def _reshape(node: ir.Node, edit: Editor) -> Replacement:
    return edit.reshape(operand(node), dims(node.outputs[0])) if inner(operand(node), *RESHAPES) else None


def _runs(keys: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """Neighbouring axes with equal keys. Those of size 1 belong to none."""
    axes = [axis for axis, size in enumerate(sizes) if size != 1] or [0]
    return [list(run) for _, run in itertools.groupby(axes, keys.__getitem__)]


def _merged(shape: Sequence[int], runs: list[list[int]]) -> list[int]:
    return [math.prod(shape[axis] for axis in run) for run in runs]


def _aligned(value: ir.Value, count: int) -> list[int]:
    return [1] * (count - rank(value)) + list(dims(value))


def _elementwise(node: ir.Node, edit: Editor) -> Replacement:
    output = dims(node.outputs[0])
    values = [value for _, value in data_inputs(node)]
    shapes = [_aligned(value, len(output)) for value in values]
    runs = _runs([tuple(size == 1 for size in sizes) for sizes in zip(*shapes, strict=True)] or [()], output or [1])
    if len(runs) > MOST_AXES:  # They broadcast in too many directions, so each is repeated to the full size first.
        flat = [edit.reshape(_repeated(value, output, edit), [math.prod(output)]) for value in values]
    else:
        flat = [edit.reshape(value, _merged(shape or [1], runs)) for value, shape in zip(values, shapes, strict=True)]
    return edit.op(node.op_type, *flat, *node.inputs[len(values) :], **attributes(node))


def _around(shape: Sequence[int], axis: int) -> list[int]:
    return [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])]


def _on_axis(value: ir.Value, axis: int, edit: Editor, step: Callable[[ir.Value], ir.Value]) -> ir.Value:
    """Let `step` work on the middle axis of three."""
    shape = list(dims(value))
    result = step(edit.reshape(value, _around(shape, axis)))
    shape[axis] = math.prod(dims(result)) // (math.prod(shape) // shape[axis])
    return edit.reshape(result, shape)


def _along_one_axis(node: ir.Node, edit: Editor) -> Replacement:
    axis = axis_of(node, _ALONG_ONE_AXIS[node.op_type])
    count = len(node.inputs) if node.op_type == "Concat" else 1
    is_last = axis == rank(operand(node)) - 1
    flat = [edit.reshape(value, _around(dims(value), axis)[: 3 - is_last]) for value in operands(node)[:count]]
    others = list(node.inputs[count:])
    if node.op_type == "Gather":
        others = [edit.reshape(operand(node, 1), [math.prod(dims(operand(node, 1)))])]
    return edit.multi_op(node.op_type, len(results(node)), *flat, *others, **{**attributes(node), "axis": 1})


def _cumsum(node: ir.Node, edit: Editor) -> Replacement:
    axis = scalar(node.inputs[1])
    if axis is None:
        return None
    x = operand(node)
    return _on_axis(x, int(axis) % rank(x), edit, lambda flat: edit.op("CumSum", flat, 1, **attributes(node)))


def _norm(node: ir.Node, edit: Editor) -> Replacement:
    x = operand(node)
    if axis_of(node, -1) != rank(x) - 1 or len(results(node)) > 1 or any(rank(v) > 1 for v in operands(node)[1:]):
        return None
    rows = edit.reshape(x, [1, math.prod(dims(x)[:-1]), dims(x)[-1]])
    return edit.op(node.op_type, rows, *node.inputs[1:], **{**attributes(node), "axis": -1})


def _reduce(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    axes = reduced_axes(node)
    if not axes:
        return None
    runs = _runs(
        [axis in axes for axis in range(rank(value))], [0 if a in axes else n for a, n in enumerate(dims(value))]
    )
    value = edit.reshape(value, _merged(dims(value), runs))
    reduced = [i for i, run in enumerate(runs) if run[0] in axes]
    if len(runs) <= MOST_AXES:
        return edit.op(node.op_type, value, reduced, keepdims=1)
    if node.op_type not in ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"):
        return None
    for axis in reduced:
        value = _on_axis(value, axis, edit, lambda flat: edit.op(node.op_type, flat, [1], keepdims=1))
    return value


def _transpose(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    wanted = permutation(node)
    sizes = dims(value)
    now, wanted = ([axis for axis in order if sizes[axis] != 1] for order in (range(len(sizes)), wanted))
    while now != wanted:
        # Runs of axes that are neighbours both now and at the end move as one.
        runs = [
            [axis for _, axis in run]
            for _, run in itertools.groupby(enumerate(now), lambda p: wanted.index(p[1]) - p[0])
        ]
        if len(runs) > MOST_AXES:  # Bring the next run to its place, and go round again.
            done = next(index for index, (a, b) in enumerate(zip(now, wanted, strict=True)) if a != b)
            moved = next(run for run in runs if run[0] == wanted[done])
            start = now.index(moved[0])
            runs = [run for run in (now[:done], now[done:start], moved, now[start + len(moved) :]) if run]
            order = list(range(len(runs)))
            order.insert(1 if done else 0, order.pop(runs.index(moved)))
        else:
            order = sorted(range(len(runs)), key=lambda index: wanted.index(runs[index][0]))
        value = edit.transpose(edit.reshape(value, _merged(sizes, runs)), order)
        now = [axis for index in order for axis in runs[index]]
    return value


def _repeated(value: ir.Value, shape: Sequence[int], edit: Editor) -> ir.Value:
    value = edit.reshape(value, _aligned(value, len(shape)))
    for axis, size in enumerate(shape):
        if (times := size // dims(value)[axis]) > 1:
            value = _on_axis(value, axis, edit, lambda flat: edit.op("Tile", flat, [1, times, 1]))
    return value


def _repeat(node: ir.Node, edit: Editor) -> Replacement:
    return _repeated(operand(node), dims(node.outputs[0]), edit)


def _slice(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    spans = slice_spans(node)
    for axis, span in (spans or {}).items():
        stop = span.stop if span.stop >= 0 else -(2**62)
        value = _on_axis(value, axis, edit, lambda flat: edit.op("Slice", flat, [span.start], [stop], [1], [span.step]))  # noqa: B023
    return None if spans is None else value


def _pad(node: ir.Node, edit: Editor) -> Replacement:
    value = operand(node)
    amounts = pad_amounts(node)
    for axis, (before, after) in enumerate(amounts or []):
        if before or after:
            settings = [0, before, 0, 0, after, 0], optional(node, 2)
            value = _on_axis(value, axis, edit, lambda flat: edit.op("Pad", flat, *settings, **attributes(node)))  # noqa: B023
    return None if amounts is None else value


def _matmul(node: ir.Node, edit: Editor) -> Replacement:
    left, right = operands(node)
    if rank(right) <= 2:
        rows = edit.reshape(left, [math.prod(dims(left)[:-1]), dims(left)[-1]])
        return edit.op("MatMul", rows, edit.reshape(right, [dims(right)[0], math.prod(dims(right)[1:])]))
    left = edit.reshape(left, _aligned(left, max(rank(left), 2)))
    batch = np.broadcast_shapes(dims(left)[:-2], dims(right)[:-2])
    whole = (_repeated(value, (*batch, *dims(value)[-2:]), edit) for value in (left, right))
    return edit.op("MatMul", *(edit.reshape(value, [math.prod(batch), *dims(value)[-2:]]) for value in whole))


_BY_OPERATOR = {
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _norm),
    "CumSum": _cumsum,
    "MatMul": _matmul,
    "Pad": _pad,
    "Slice": _slice,
    "Transpose": _transpose,
}
