"""Read the operators that move blocks of pixels into the batch and back, where they are no dilated convolution."""

import math

from inlay.graph.values import dims
from inlay.tflite.from_tflite.common import reshaped
from inlay.tflite.reader import Reader, Translated


def space_to_batch(reader: Reader) -> Translated:
    block = reader.setting(1).tolist()
    count = len(block)
    spatial_axes = list(range(1, count + 1))
    padded = reader.op("Pad", reader.operand(0), reader.setting(2).T.ravel().tolist(), None, spatial_axes)
    batch, *sizes = dims(padded)
    block_counts = [size // step for size, step in zip(sizes, block, strict=False)]
    rest = sizes[count:]

    split_shape = [batch]
    for block_count, step in zip(block_counts, block, strict=True):
        split_shape += [block_count, step]
    in_blocks = reshaped(reader, padded, [*split_shape, math.prod(rest)])
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), 2 * count + 1]
    moved = reader.op("Transpose", in_blocks, perm=order)
    return Translated([reshaped(reader, moved, [batch * math.prod(block), *block_counts, *rest])])


def batch_to_space(reader: Reader) -> Translated:
    x = reader.operand(0)
    block = reader.setting(1).tolist()
    crops = reader.setting(2)
    count = len(block)
    batch = dims(x)[0] // math.prod(block)
    block_counts = dims(x)[1 : count + 1]
    rest = dims(x)[count + 1 :]

    in_blocks = reshaped(reader, x, [*block, batch, *block_counts, math.prod(rest)])
    order = [count]
    for axis in range(count):
        order += [count + 1 + axis, axis]
    moved = reader.op("Transpose", in_blocks, perm=[*order, 2 * count + 1])
    sizes = [block_count * step for block_count, step in zip(block_counts, block, strict=True)]
    whole = reshaped(reader, moved, [batch, *sizes, *rest])
    ends = (sizes - crops[:, 1]).tolist()
    return Translated([reader.op("Slice", whole, crops[:, 0].tolist(), ends, list(range(1, count + 1)))])
