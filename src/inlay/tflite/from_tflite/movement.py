"""Read the operators that reshape, join, pad, repeat or resize tensors."""

import numpy as np

from inlay.graph.arrays import Array
from inlay.graph.values import dims
from inlay.tflite.from_tflite.common import (
    counted_from_the_start,
    graph_axis,
    operand_in_any_layout,
    operands_in_any_layout,
    reshaped,
    with_fused_activation,
)
from inlay.tflite.reader import TO_FIRST, Reader, Translated, real_type


def shape(reader: Reader) -> Translated:
    result = reader.op("Cast", list(reader.shape()), to=real_type(reader.operator.outputs[0]))
    return Translated([result])


def expand_dims(reader: Reader) -> Translated:
    result = reader.op("Unsqueeze", reader.operand(0), [reader.setting(1).item()])
    return Translated([result])


def squeeze(reader: Reader) -> Translated:
    x = reader.operand(0)
    axes = list(reader.option("squeezeDims", ()))
    return Translated([reader.op("Squeeze", x, axes or None)])


def reshape(reader: Reader) -> Translated:
    """The new shape is the second operand if that is a vector, and else an option."""
    x = reader.operand(0)
    if any(reader.operator.inputs[1:]) and len(reader.shape(1)) == 1:
        new_shape = reader.setting(1)
    else:
        new_shape = np.asarray(reader.option("newShape", ()))
    return Translated([reshaped(reader, x, new_shape.tolist())])


def transpose(reader: Reader) -> Translated:
    given_order = reader.setting(1)
    rank = len(reader.shape())
    order = [counted_from_the_start(axis, rank) for axis in given_order]
    return Translated([reader.op("Transpose", reader.operand(0), perm=order)])


def concatenation(reader: Reader) -> Translated:
    parts, channels_first = operands_in_any_layout(reader)
    axis = graph_axis(reader.option("axis"), len(reader.shape()), channels_first)
    result = reader.op("Concat", *parts, axis=axis)
    return Translated([with_fused_activation(reader, result)], channels_first)


def pack(reader: Reader) -> Translated:
    axis = reader.option("axis")
    parts = []
    for tensor in reader.operator.inputs:
        parts.append(reader.op("Unsqueeze", reader.value(tensor), [axis]))
    return Translated([reader.op("Concat", *parts, axis=axis)])


def pad(reader: Reader) -> Translated:
    if reader.option("mode"):  # ONNX has no padding that repeats the edge and then mirrors.
        raise NotImplementedError
    x, channels_first = operand_in_any_layout(reader)
    amounts = reader.setting(1)
    if channels_first:
        amounts = amounts[TO_FIRST]
    # TFLite has a pair for each axis. ONNX has the amounts before all axes, and then those after.
    pads = amounts.T.ravel().tolist()
    mode = "reflect" if reader.operator.code == "MIRROR_PAD" else "constant"
    result = reader.op("Pad", x, pads, _fill_value(reader), mode=mode)
    return Translated([result], channels_first)


def _fill_value(reader: Reader) -> Array | None:
    if reader.operator.code != "PADV2":
        return None
    tensor = reader.operator.inputs[2]
    if tensor is None:
        return None
    if weight := tensor.weight():
        return weight.real().reshape(())
    return reader.setting(2).reshape(())


def tile(reader: Reader) -> Translated:
    return Translated([reader.op("Tile", reader.operand(0), reader.setting(1).tolist())])


def gather(reader: Reader) -> Translated:
    table = reader.operand(0)
    if reader.option("batchDims"):
        raise NotImplementedError
    return Translated([reader.op("Gather", table, reader.operand(1), axis=reader.option("axis"))])


def depth_to_space(reader: Reader) -> Translated:
    x = reader.operand(0, channels_first=True)
    return Translated([reader.op("DepthToSpace", x, blocksize=reader.option("blockSize"))], channels_first=True)


def space_to_depth(reader: Reader) -> Translated:
    x = reader.operand(0, channels_first=True)
    return Translated([reader.op("SpaceToDepth", x, blocksize=reader.option("blockSize"))], channels_first=True)


def resize(reader: Reader) -> Translated:
    x = reader.operand(0, channels_first=True)
    mode = "linear" if reader.operator.code == "RESIZE_BILINEAR" else "nearest"
    if reader.option("alignCorners"):
        coordinates = "align_corners"
        rounding = "round_prefer_ceil"
    elif reader.option("halfPixelCenters"):
        coordinates = "half_pixel"
        rounding = "round_prefer_ceil"
    else:
        coordinates = "asymmetric"
        rounding = "floor"
    sizes = [*dims(x)[:2], *reader.setting(1).tolist()]
    result = reader.op(
        "Resize", x, None, None, sizes, mode=mode, coordinate_transformation_mode=coordinates, nearest_mode=rounding
    )
    return Translated([result], channels_first=True)
