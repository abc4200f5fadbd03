"""Read the operators that cut a tensor: slices, splits and UNPACK."""

from types import EllipsisType

import numpy as np

from inlay.graph.values import dims
from inlay.tflite.from_tflite.common import graph_axis, operand_in_any_layout, reshaped
from inlay.tflite.reader import Reader, Translated

# One entry of an index, as NumPy spells it. None adds an axis, and an integer takes one away.
_IndexEntry = slice | int | EllipsisType | None
# ONNX reads an end of -1 as the last element, so a backward slice needs a far lower one to reach the first.
_BEFORE_THE_START = -(2**62)


def equal_split(reader: Reader) -> Translated:
    """Its operands are the axis and the tensor."""
    count = len(reader.operator.outputs)
    x, channels_first = operand_in_any_layout(reader, 1)
    axis = graph_axis(reader.setting(0).item(), len(dims(x)), channels_first)
    sizes = [dims(x)[axis] // count] * count
    return Translated(reader.multi_op("Split", count, x, sizes, axis=axis), channels_first)


def sized_split(reader: Reader) -> Translated:
    """Its operands are the tensor, the sizes and the axis. A size of -1 takes what the others leave."""
    count = len(reader.operator.outputs)
    x, channels_first = operand_in_any_layout(reader)
    axis = graph_axis(reader.setting(2).item(), len(dims(x)), channels_first)
    sizes = reader.setting(1).tolist()
    if -1 in sizes:
        taken_by_others = sum(sizes) + 1
        sizes[sizes.index(-1)] = dims(x)[axis] - taken_by_others
    return Translated(reader.multi_op("Split", count, x, sizes, axis=axis), channels_first)


def unpack(reader: Reader) -> Translated:
    count = len(reader.operator.outputs)
    axis = reader.option("axis")
    parts = reader.multi_op("Split", count, reader.operand(0), [1] * count, axis=axis)
    return Translated([reader.op("Squeeze", part, [axis]) for part in parts])


def plain_slice(reader: Reader) -> Translated:
    shape = reader.shape()
    starts = reader.setting(1).tolist()
    sizes = reader.setting(2).tolist()
    index: list[_IndexEntry] = []
    for start, size in zip(starts, sizes, strict=True):
        if size == -1:
            index.append(slice(start, None))
        else:
            index.append(slice(start, start + size))
    return _indexed(reader, shape, index)


def strided_slice(reader: Reader) -> Translated:
    shape = reader.shape()
    starts = reader.setting(1).tolist()
    ends = reader.setting(2).tolist()
    steps = reader.setting(3).tolist()
    index = []
    for position, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        index.append(_strided_entry(reader, position, start, end, step))
    return _indexed(reader, shape, index)


def _strided_entry(reader: Reader, position: int, start: int, end: int, step: int) -> _IndexEntry:
    def is_set(mask: str) -> bool:
        return bool(reader.option(mask) & (1 << position))

    if is_set("ellipsisMask"):
        return Ellipsis
    if is_set("newAxisMask"):
        return None
    if is_set("shrinkAxisMask"):
        return 0 if is_set("beginMask") else start

    first: int | None = start
    if is_set("beginMask"):
        first = None
    if is_set("endMask"):
        return slice(first, None, step)
    if reader.option("offset"):
        return slice(first, start + end, step)
    return slice(first, end, step)


def _indexed(reader: Reader, shape: tuple[int, ...], index: list[_IndexEntry]) -> Translated:
    """The first operand, which has that shape, as NumPy would index it."""
    result_shape = np.broadcast_to(False, shape)[tuple(index)].shape
    entries = _one_entry_for_each_axis(index, len(shape))
    keeps_its_axes = len(result_shape) == 4 and all(isinstance(entry, slice) for entry in entries)
    channels_first = keeps_its_axes and reader.has_channels_first(reader.operator.inputs[:1])

    starts = []
    ends = []
    axes = []
    steps = []
    for axis, (size, entry) in enumerate(zip(shape, entries, strict=True)):
        if isinstance(entry, slice):
            span = range(size)[entry]
        else:
            position = range(size)[entry]
            span = range(position, position + 1)
        starts.append(span.start)
        ends.append(span.stop if span.stop >= 0 else _BEFORE_THE_START)
        axes.append(graph_axis(axis, len(shape), channels_first))
        steps.append(span.step)

    x = reader.operand(0, channels_first=channels_first)
    result = reader.op("Slice", x, starts, ends, axes, steps)
    if not channels_first and dims(result) != result_shape:
        result = reshaped(reader, result, result_shape)
    return Translated([result], channels_first)


def _one_entry_for_each_axis(index: list[_IndexEntry], rank: int) -> list[slice | int]:
    """The index without its new axes, and with whole slices for the axes that it does not name."""
    named_axes = sum(isinstance(entry, slice | int) for entry in index)
    whole_axes = [slice(None)] * (rank - named_axes)
    entries: list[slice | int] = []
    for entry in index:
        if isinstance(entry, EllipsisType):
            entries.extend(whole_axes)
        elif entry is not None:
            entries.append(entry)
    if Ellipsis not in index:
        entries.extend(whole_axes)
    return entries
