"""Each ONNX operator in TFLite's, in integers. `backends.micro.rules` says which forms can come here."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.infer import permutation
from inlay.graph.layout import (
    Order,
    channels_last,
    fused_clamp,
    held_shape,
    is_flattened_for_weights,
    is_fully_connected,
    order_of,
    plain,
    read_order,
)
from inlay.graph.operators import RESHAPES, Window, clamp_limits, pad_amounts, slice_spans, windows
from inlay.graph.quantized import Parameters
from inlay.graph.resize import tensorflow_recipe
from inlay.graph.values import (
    attribute,
    axis_of,
    constant,
    dims,
    name_of,
    operand,
    operands,
    optional,
    rank,
    reduced_axes,
    scalar,
)
from inlay.tflite.objects import Tensor
from inlay.tflite.vocabulary import BINARY, CLAMPS, FUSED_CLAMPS, LONGEST_PADDED_STRIDE, REDUCTIONS, SAME, UNARY, VALID
from inlay.tflite.writer import Writer

Translation = Callable[[ir.Node, Writer], None]
TRANSLATIONS: dict[str, Translation] = {}
_IMAGE = channels_last(4)
_INT32 = 2
# TensorFlow Lite Micro aborts if the step of a sum is further below its operands', as when the sum is always 0.
_FINEST_SUM = {8: 2**18, 16: 2**13}
# The only encodings in which the kernels give these results, by width.
_PROBABILITIES: dict[int, Parameters] = {8: (np.float32(2**-8), np.int8(-128)), 16: (np.float32(2**-15), np.int16(0))}
_WITHIN_ONE: dict[int, Parameters] = {8: (np.float32(2**-7), np.int8(0)), 16: _PROBABILITIES[16]}


def _translates(*op_types: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(op_types, translation))
        return translation

    return register


def _first(node: ir.Node, w: Writer, encoding: Parameters | None = None) -> tuple[Tensor, Order]:
    order = read_order(node, operand(node))
    return w.read(operand(node), order, encoding), order


def _finish(
    node: ir.Node, w: Writer, order: Order, code: str, inputs: Sequence[Tensor | None], kind: str = "", **options: Any
) -> None:
    """Write an operator whose result may have any encoding, with the clamp after it if it can fuse one."""
    clamp = fused_clamp(node)
    result = (clamp or node).outputs[0]
    if limits := clamp_limits(clamp):
        options["fusedActivationFunction"] = FUSED_CLAMPS[limits]
    encoding = w.encoding(result)
    if encoding and code in ("ADD", "SUB"):
        coarsest = max(np.float32(each.encoding[0]) for each in inputs if each and each.encoding)
        encoding = max(encoding[0], coarsest / _FINEST_SUM[w.bits]), encoding[1]
    w.define(result, w.op(code, inputs, w.tensor(held_shape(result, order), encoding), kind, **options), order)


def _move(
    node: ir.Node, w: Writer, order: Order, code: str, inputs: Sequence[Tensor], kind: str = "", **options: Any
) -> None:
    """Write an operator whose result has the encoding of its first input."""
    result = node.outputs[0]
    w.define(result, w.op(code, inputs, w.like(inputs[0], held_shape(result, order)), kind, **options), order)


@_translates(*UNARY, "Gelu", "LeakyRelu", "Neg", "Pow", "Softmax")
def _unary(node: ir.Node, w: Writer) -> None:
    x, order = _first(node, w)
    match node.op_type:
        case "Gelu":
            _finish(node, w, order, "GELU", [x], "Gelu", approximate=attribute(node, "approximate") == "tanh")
        case "LeakyRelu":
            _finish(node, w, order, "LEAKY_RELU", [x], "LeakyRelu", alpha=attribute(node, "alpha", 0.01))
        case "Neg":
            zero = w.rounded(np.zeros(1, np.float32), w.quantization.encodings[w.bits][name_of(operand(node))])
            _finish(node, w, order, "SUB", [zero, x], "Sub")
        case "HardSwish" if w.bits == 16:
            _wide_hard_swish(node, w, x, order)
        case "Softmax":
            encoding = _PROBABILITIES[w.bits]
            w.define(node.outputs[0], w.op("SOFTMAX", [x], w.tensor(x.shape, encoding), "Softmax", beta=1.0), order)
        case "Sigmoid" | "Tanh":
            encoding = (_WITHIN_ONE if node.op_type == "Tanh" else _PROBABILITIES)[w.bits]
            w.define(node.outputs[0], w.op(UNARY[node.op_type], [x], w.tensor(x.shape, encoding)), order)
        case _:
            _finish(node, w, order, UNARY.get(node.op_type, "RSQRT"), [x])


def _wide_hard_swish(node: ir.Node, w: Writer, x: Tensor, order: Order) -> None:
    """x * relu6(x + 3) / 6, as the runtimes have the operator only for int8, and its networks need 16 bits most."""
    scale, zero = w.quantization.encodings[16][name_of(node.outputs[0])]
    three, sixth = (w.rounded(np.array([each], np.float32), (np.float32(each / 2**14), zero)) for each in (3, 1 / 6))
    gate = w.tensor(x.shape, (np.float32(6 / 32767), zero))
    w.op("ADD", [x, three], gate, "Add", fusedActivationFunction=FUSED_CLAMPS[0, 6])
    sixfold = w.op("MUL", [x, gate], w.tensor(x.shape, (6 * scale, zero)), "Mul")
    _finish(node, w, order, "MUL", [sixfold, sixth], "Mul")


@_translates("Clip", "Relu")
def _clamp(node: ir.Node, w: Writer) -> None:
    (x, order) = _first(node, w)
    limits = clamp_limits(node)
    assert limits is not None
    if limits in CLAMPS and (w.bits, CLAMPS[limits]) != (16, "RELU_0_TO_1"):  # which LiteRT lacks
        _finish(node, w, order, CLAMPS[limits], [x])
        return
    for code, limit in zip(("MAXIMUM", "MINIMUM"), limits, strict=True):
        if math.isfinite(limit) and (encoding := x.encoding):
            x = w.op(
                code, [x, w.rounded(np.array([limit], np.float32), encoding)], w.like(x, x.shape), "MaximumMinimum"
            )
    w.define(node.outputs[0], x, order)


@_translates(*BINARY)
def _binary(node: ir.Node, w: Writer) -> None:
    result = node.outputs[0]
    compares = node.op_type in ("Max", "Min")
    order = order_of(result)
    inputs = []
    for value in operands(node):
        lacking = rank(result) - rank(value)
        shape = [dims(value)[axis - lacking] if axis >= lacking else 1 for axis in order]
        while len(shape) > max(rank(value), 1) and shape[0] == 1:
            shape.pop(0)
        inputs.append(
            w.reshaped(w.read(value, read_order(node, value), w.encoding(result) if compares else None), shape)
        )
    kind = "MaximumMinimum" if compares else "" if node.op_type == "PRelu" else node.op_type
    _finish(node, w, order, BINARY[node.op_type], inputs, kind)


def _padded(w: Writer, x: Tensor, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    encoding = x.encoding
    assert encoding is not None
    result = w.like(x, [size + sum(pair) for size, pair in zip(x.shape, amounts, strict=True)])
    filler = w.rounded(np.asarray(fill, np.float32), encoding)
    if filler.data == encoding[1]:
        return w.op("PAD", [x, w.integers(amounts)], result, "Pad")
    return w.op("PADV2", [x, w.integers(amounts), filler], result, "PadV2")


def _windowed(node: ir.Node, w: Writer, axes: Sequence[Window]) -> tuple[Tensor, dict[str, int]]:
    """TFLite pads only as SAME does, and an average then leaves the padding out."""
    x = w.read(operand(node), _IMAGE)
    padding = VALID
    if any(axis.is_padded for axis in axes):
        is_same = all(axis.is_same and axis.stride <= LONGEST_PADDED_STRIDE for axis in axes)
        if not attribute(node, "count_include_pad", 0) and (is_same or node.op_type == "AveragePool"):
            padding = SAME
        else:
            amounts = [(0, 0), *((axis.before, axis.needed_after) for axis in axes), (0, 0)]
            x = _padded(w, x, amounts, -math.inf if node.op_type == "MaxPool" else 0)
    return x, {"padding": padding, "strideH": axes[0].stride, "strideW": axes[1].stride}


@_translates("Conv")
def _convolution(node: ir.Node, w: Writer) -> None:
    axes = windows(node)
    (weight, bias) = w.quantization.layers[name_of(node)]
    x, options = _windowed(node, w, axes)
    options |= {"dilationHFactor": axes[0].dilation, "dilationWFactor": axes[1].dilation}
    (outputs, inputs) = weight.integers.shape[:2]
    groups = attribute(node, "group", 1)
    code = "CONV_2D"
    kind = "Conv2D"
    order = [0, 2, 3, 1]
    if inputs == 1 < groups:
        code = "DEPTHWISE_CONV_2D"
        kind = "DepthwiseConv2D"
        order = [1, 2, 3, 0]
        options["depthMultiplier"] = outputs // groups
    tensors = x, w.weight(weight.transposed(order), "weights"), w.weight(bias, "bias")
    _finish(node, w, _IMAGE, code, tensors, kind, **options)


@_translates("ConvTranspose")
def _transposed_convolution(node: ir.Node, w: Writer) -> None:
    """Padding other than SAME is cut from the whole result."""
    axes = windows(node)
    (weight, bias) = w.quantization.layers[name_of(node)]
    result = node.outputs[0]
    shape = held_shape(result, _IMAGE)
    whole = [shape[0], *((axis.size - 1) * axis.stride + axis.kernel for axis in axes), shape[3]]
    is_same = whole != shape and all(replace(axis, size=axis.output, output=axis.size).is_same for axis in axes)
    is_same = is_same and all(axis.output == axis.size * axis.stride for axis in axes)
    made = w.tensor(shape if is_same else whole, w.encoding(result))
    weights = w.weight(weight.transposed([1, 2, 3, 0]), "weights")
    inputs = w.integers(made.shape), weights, w.read(operand(node), _IMAGE), w.weight(bias, "bias")
    options = {"padding": SAME if is_same else VALID, "strideH": axes[0].stride, "strideW": axes[1].stride}
    w.op("TRANSPOSE_CONV", inputs, made, "TransposeConv", **options)
    if list(made.shape) != shape:
        starts = [0, *(axis.before for axis in axes), 0]
        made = w.op("SLICE", [made, w.integers(starts), w.integers(shape)], w.like(made, shape), "Slice")
    w.define(result, made, _IMAGE)


@_translates("AveragePool", "MaxPool")
def _pool(node: ir.Node, w: Writer) -> None:
    axes = windows(node)
    code = "MAX_POOL_2D" if node.op_type == "MaxPool" else "AVERAGE_POOL_2D"
    x, options = _windowed(node, w, axes)
    _move(node, w, _IMAGE, code, [x], "Pool2D", filterHeight=axes[0].kernel, filterWidth=axes[1].kernel, **options)


@_translates("Gemm", "MatMul")
def _product(node: ir.Node, w: Writer) -> None:
    x = operand(node)
    order = plain(rank(node.outputs[0]))
    if not is_fully_connected(node):
        centred = w.quantization.operands
        sides = [
            w.read(side, plain(rank(side)), centred.get((name_of(node), i))) for i, side in enumerate(operands(node))
        ]
        _finish(node, w, order, "BATCH_MATMUL", sides, "BatchMatMul")
        return
    weight, bias = w.quantization.layers[name_of(node)]
    weight = weight if attribute(node, "transB", 0) else weight.transposed([1, 0])
    weight = replace(weight, integers=weight.integers[:, w.shuffles.get(x, slice(None))])
    inputs = w.read(x, plain(rank(x))), w.weight(weight, "weights"), w.weight(bias, "bias")
    _finish(node, w, order, "FULLY_CONNECTED", inputs, "FullyConnected", keepNumDims=rank(x) != 2)


@_translates(*REDUCTIONS, "ArgMax", "GlobalAveragePool", "GlobalMaxPool")
def _reduction(node: ir.Node, w: Writer) -> None:
    (x, order) = _first(node, w)
    result = node.outputs[0]
    keeps = bool(attribute(node, "keepdims", 1))
    if node.op_type in REDUCTIONS:
        code = REDUCTIONS[node.op_type]
        axes = reduced_axes(node) or []
    elif node.op_type == "ArgMax":
        code = "ARG_MAX"
        axes = [axis_of(node, 0)]
    else:
        code = "MEAN" if node.op_type == "GlobalAveragePool" else "REDUCE_MAX"
        axes = list(range(2, len(order)))
    kept = [axis for axis in order if axis not in axes]
    lying = order if keeps else tuple(map(sorted(kept).index, kept))
    keeps = keeps and code != "ARG_MAX"
    if code == "ARG_MAX" and len(order) == 4 and axes[0] == order[-1]:  # Vela fails on a batch.
        x = w.reshaped(x, [1, x.shape[0] * x.shape[1], *x.shape[2:]])
    if not kept and not keeps:  # The result would have no axes.
        x = w.reshaped(x, [1, math.prod(x.shape)])
        order = (0, 1)
        kept = [0]
        axes = [1]
    shape = [size if axis in kept else 1 for axis, size in zip(order, x.shape, strict=False) if axis in kept or keeps]
    if code == "ARG_MAX":
        x = w.op(code, [x, w.integers(order.index(axes[0]))], w.tensor(shape, None), "ArgMax", outputType=_INT32)
    elif axes:
        encoding = w.encoding(result) if code in ("MEAN", "SUM") else x.encoding
        x = w.op(
            code, (x, w.integers(sorted(map(order.index, axes)))), w.tensor(shape, encoding), "Reducer", keepDims=keeps
        )
    w.define(result, x, lying)


@_translates(*RESHAPES)
def _reshape(node: ir.Node, w: Writer) -> None:
    """Write nothing for a reshape: each reader asks for the shape that it needs."""
    source = operand(node)
    result = node.outputs[0]
    x, order = _first(node, w)
    if is_flattened_for_weights(node):
        w.shuffles[result] = (
            np.arange(math.prod(dims(source))).reshape(dims(source)).transpose(order).ravel()[: dims(result)[1]]
        )
    w.define(result, x, plain(2) if result in w.shuffles else order_of(result))


@_translates("Cast", "DequantizeLinear", "QuantizeLinear")
def _edge(node: ir.Node, w: Writer) -> None:
    """The model's own integers, or indices of another width."""
    w.define(node.outputs[0], *w.at_width(operand(node)))


@_translates("Transpose")
def _transpose(node: ir.Node, w: Writer) -> None:
    order = order_of(node.outputs[0])
    w.define(node.outputs[0], w.read(operand(node), tuple(permutation(node)[axis] for axis in order)), order)


@_translates("Concat")
def _concat(node: ir.Node, w: Writer) -> None:
    order = order_of(node.outputs[0])
    encoding = w.encoding(node.outputs[0])
    parts = [w.read(value, order, encoding) for value in operands(node)]
    _finish(node, w, order, "CONCATENATION", parts, "Concatenation", axis=order.index(axis_of(node, 0)))


@_translates("Split")
def _split(node: ir.Node, w: Writer) -> None:
    x, order = _first(node, w)
    parts = [w.like(x, held_shape(value, order)) for value in node.outputs]
    axis = order.index(axis_of(node, 0))
    sizes = [part.shape[axis] for part in parts]
    if len(set(sizes)) == 1:
        w.multi_op("SPLIT", [w.integers(axis), x], parts, "Split", numSplits=len(parts))
    else:
        w.multi_op("SPLIT_V", [x, w.integers(sizes), w.integers(axis)], parts, "SplitV", numSplits=len(parts))
    for value, part in zip(node.outputs, parts, strict=True):
        w.define(value, part, order)


@_translates("Slice")
def _slice(node: ir.Node, w: Writer) -> None:
    x, order = _first(node, w)
    spans = [(slice_spans(node) or {}).get(axis, range(size)) for axis, size in zip(order, x.shape, strict=True)]
    starts = w.integers([span.start for span in spans])
    if all(span.step == 1 or len(span) == 1 for span in spans):
        _move(node, w, order, "SLICE", [x, starts, w.integers(list(map(len, spans)))], "Slice")
        return
    inputs = x, starts, w.integers([max(span.stop, 0) for span in spans]), w.integers([span.step for span in spans])
    to_the_start = sum(1 << axis for axis, span in enumerate(spans) if span.stop < 0)
    _move(node, w, order, "STRIDED_SLICE", inputs, "StridedSlice", endMask=to_the_start)


@_translates("Pad")
def _pad(node: ir.Node, w: Writer) -> None:
    x, order = _first(node, w, w.encoding(node.outputs[0]))
    amounts = [(pad_amounts(node) or [])[axis] for axis in order]
    if attribute(node, "mode") == "reflect":
        _move(node, w, order, "MIRROR_PAD", [x, w.integers(amounts)], "MirrorPad")
    else:
        w.define(node.outputs[0], _padded(w, x, amounts, scalar(optional(node, 2)) or 0), order)


@_translates("Tile")
def _tile(node: ir.Node, w: Writer) -> None:
    x, order = _first(node, w)
    _move(node, w, order, "TILE", [x, w.integers(np.floor_divide(held_shape(node.outputs[0], order), x.shape))], "Tile")


@_translates("Gather")
def _gather(node: ir.Node, w: Writer) -> None:
    (table, picks) = operands(node)
    axis = axis_of(node, 0)
    fixed = constant(picks)
    indices = (
        w.read(picks, plain(rank(picks))) if fixed is None else w.integers(np.atleast_1d(fixed % dims(table)[axis]))
    )
    x = w.read(table, plain(rank(table)))
    made = w.like(x, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])
    w.define(node.outputs[0], w.op("GATHER", [x, indices], made, "Gather", axis=axis), plain(rank(node.outputs[0])))


@_translates("DepthToSpace", "SpaceToDepth")
def _blocks(node: ir.Node, w: Writer) -> None:
    code = "DEPTH_TO_SPACE" if node.op_type == "DepthToSpace" else "SPACE_TO_DEPTH"
    _move(node, w, _IMAGE, code, [w.read(operand(node), _IMAGE)], node.op_type, blockSize=attribute(node, "blocksize"))


@_translates("Resize")
def _resize(node: ir.Node, w: Writer) -> None:
    recipe = tensorflow_recipe(node)
    is_linear = attribute(node, "mode") == "linear"
    code, kind = (
        ("RESIZE_BILINEAR", "ResizeBilinear") if is_linear else ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")
    )
    inputs = w.read(operand(node), _IMAGE), w.integers(dims(node.outputs[0])[2:])
    _move(
        node,
        w,
        _IMAGE,
        code,
        inputs,
        kind,
        alignCorners=recipe == "align_corners",
        halfPixelCenters=recipe == "half_pixel",
    )
