"""Write the operators that reshape, cut, join, pad, repeat or resize tensors."""

import math

import numpy as np
import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.layout import held_shape, is_flattened_for_weights, order_of, plain
from inlay.graph.operators import pad_amounts, slice_spans
from inlay.graph.resize import tensorflow_recipe
from inlay.graph.values import attribute, axis_of, constant, dims, operand, operands, optional, rank, scalar
from inlay.tflite.to_tflite.common import NHWC, first_operand, padded, write_keeping_encoding, write_requantizing
from inlay.tflite.writer import Writer


def reshape(node: ir.Node, writer: Writer) -> None:
    """Write nothing for a reshape: each reader asks for the shape that it needs."""
    result = node.outputs[0]
    x, order = first_operand(node, writer)
    if not is_flattened_for_weights(node):
        writer.define(result, x, order_of(result))
        return

    source_shape = dims(operand(node))
    element_numbers = np.arange(math.prod(source_shape)).reshape(source_shape)
    row_length = dims(result)[1]
    writer.shuffles[result] = element_numbers.transpose(order).ravel()[:row_length]
    writer.define(result, x, plain(2))


def conversion(node: ir.Node, writer: Writer) -> None:
    """Write nothing for a node that converts the model's own integers, or indices of another width."""
    x, order = writer.at_width(operand(node))
    writer.define(node.outputs[0], x, order)


def transpose(node: ir.Node, writer: Writer) -> None:
    """Read the operand in the order that the result needs, which moves data only if it is not held so already."""
    result = node.outputs[0]
    result_order = order_of(result)
    source_axes = permutation(node)
    source_order = tuple(source_axes[axis] for axis in result_order)
    writer.define(result, writer.read(operand(node), source_order), result_order)


def concat(node: ir.Node, writer: Writer) -> None:
    order = order_of(node.outputs[0])
    encoding = writer.encoding(node.outputs[0])
    parts = [writer.read(value, order, encoding) for value in operands(node)]
    axis = order.index(axis_of(node, 0))
    write_requantizing(node, writer, order, "CONCATENATION", parts, "Concatenation", axis=axis)


def split(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)
    parts = [writer.like(x, held_shape(value, order)) for value in node.outputs]
    axis = order.index(axis_of(node, 0))
    sizes = [part.shape[axis] for part in parts]
    if len(set(sizes)) == 1:
        writer.multi_op("SPLIT", [writer.integers(axis), x], parts, "Split", numSplits=len(parts))
    else:
        inputs = [x, writer.integers(sizes), writer.integers(axis)]
        writer.multi_op("SPLIT_V", inputs, parts, "SplitV", numSplits=len(parts))
    for value, part in zip(node.outputs, parts, strict=True):
        writer.define(value, part, order)


def slice_(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)
    spans_by_axis = slice_spans(node) or {}
    spans = []
    for axis, size in zip(order, x.shape, strict=True):
        spans.append(spans_by_axis.get(axis, range(size)))

    starts = writer.integers([span.start for span in spans])
    if all(span.step == 1 or len(span) == 1 for span in spans):
        sizes = writer.integers([len(span) for span in spans])
        write_keeping_encoding(node, writer, order, "SLICE", [x, starts, sizes], "Slice")
        return

    ends = []
    steps = []
    end_mask = 0
    for position, span in enumerate(spans):
        if span.stop < 0:  # Only the mask can say that a backward slice includes the first element.
            end_mask |= 1 << position
        ends.append(max(span.stop, 0))
        steps.append(span.step)
    inputs = [x, starts, writer.integers(ends), writer.integers(steps)]
    write_keeping_encoding(node, writer, order, "STRIDED_SLICE", inputs, "StridedSlice", endMask=end_mask)


def pad(node: ir.Node, writer: Writer) -> None:
    result = node.outputs[0]
    x, order = first_operand(node, writer, writer.encoding(result))
    amounts_by_axis = pad_amounts(node) or []
    amounts = [amounts_by_axis[axis] for axis in order]
    if attribute(node, "mode") == "reflect":
        write_keeping_encoding(node, writer, order, "MIRROR_PAD", [x, writer.integers(amounts)], "MirrorPad")
    else:
        fill = scalar(optional(node, 2)) or 0
        writer.define(result, padded(writer, x, amounts, fill), order)


def tile(node: ir.Node, writer: Writer) -> None:
    x, order = first_operand(node, writer)
    repeats = np.floor_divide(held_shape(node.outputs[0], order), x.shape)
    write_keeping_encoding(node, writer, order, "TILE", [x, writer.integers(repeats)], "Tile")


def gather(node: ir.Node, writer: Writer) -> None:
    table, index_value = operands(node)
    axis = axis_of(node, 0)
    constant_indices = constant(index_value)
    if constant_indices is None:
        indices = writer.read(index_value, plain(rank(index_value)))
    else:
        # TFLite takes no negative index.
        indices = writer.integers(np.atleast_1d(constant_indices % dims(table)[axis]))

    x = writer.read(table, plain(rank(table)))
    result = writer.like(x, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    writer.op("GATHER", [x, indices], result, "Gather", axis=axis)
    writer.define(node.outputs[0], result, plain(rank(node.outputs[0])))


def depth_to_space(node: ir.Node, writer: Writer) -> None:
    x = writer.read(operand(node), NHWC)
    block_size = attribute(node, "blocksize")
    write_keeping_encoding(node, writer, NHWC, "DEPTH_TO_SPACE", [x], "DepthToSpace", blockSize=block_size)


def space_to_depth(node: ir.Node, writer: Writer) -> None:
    x = writer.read(operand(node), NHWC)
    block_size = attribute(node, "blocksize")
    write_keeping_encoding(node, writer, NHWC, "SPACE_TO_DEPTH", [x], "SpaceToDepth", blockSize=block_size)


def resize(node: ir.Node, writer: Writer) -> None:
    if attribute(node, "mode") == "linear":
        code = "RESIZE_BILINEAR"
        kind = "ResizeBilinear"
    else:
        code = "RESIZE_NEAREST_NEIGHBOR"
        kind = "ResizeNearestNeighbor"
    recipe = tensorflow_recipe(node)
    options = {"alignCorners": recipe == "align_corners", "halfPixelCenters": recipe == "half_pixel"}
    x = writer.read(operand(node), NHWC)
    new_size = writer.integers(dims(node.outputs[0])[2:])
    write_keeping_encoding(node, writer, NHWC, code, [x, new_size], kind, **options)
