"""Each TFLite operator in ONNX's. A translation returns its results, and whether they have the channels first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.values import dims
from inlay.tflite.reader import TO_FIRST, TO_LAST, Reader, real_type
from inlay.tflite.vocabulary import BINARY, CLAMPS, FUSED_CLAMPS, REDUCTIONS, SAME, UNARY

Made = tuple[ir.Value | Sequence[ir.Value], bool]
Translation = Callable[[Reader], Made]
TRANSLATIONS: dict[str, Translation] = {}
_UNARY = {
    **{code: name for name, code in UNARY.items()},
    "DEQUANTIZE": "Identity",
    "NEG": "Neg",
    "QUANTIZE": "Identity",
}
_BINARY = {**{code: name for name, code in BINARY.items()}, "ADD_N": "Sum", "POW": "Pow"}
_REDUCTIONS = {**{code: name for name, code in REDUCTIONS.items()}, "REDUCE_PROD": "ReduceProd"}
_LIMITS = {code: limits for limits, code in CLAMPS.items()}


def _translates(*codes: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(codes, translation))
        return translation

    return register


def _as_they_lie(r: Reader, indices: slice = slice(1)) -> tuple[list[ir.Value], bool]:
    tensors = r.operator.inputs[indices]
    first = r.has_channels_first(tensors)
    return [r.value(tensor, first=first) for tensor in tensors], first


def _axis(axis: int, count: int, first: bool) -> int:
    return TO_LAST[axis] if first else range(count)[axis]


def _clamped(r: Reader, x: ir.Value, limits: tuple[float, float]) -> ir.Value:
    return r.op("Relu", x) if limits[1] == math.inf else r.op("Clip", x, float(limits[0]), float(limits[1]))


def _activated(r: Reader, x: ir.Value) -> ir.Value:
    number = r.option("fusedActivationFunction")
    return _clamped(r, x, {code: limits for limits, code in FUSED_CLAMPS.items()}[number]) if number else x


@_translates(*_UNARY, *_LIMITS, "CAST", "GELU", "LEAKY_RELU", "RSQRT", "SQUARE")
def _unary(r: Reader) -> Made:
    (x,), first = _as_they_lie(r)
    match r.operator.code:
        case "CAST":
            return r.op("Cast", x, to=real_type(r.operator.outputs[0])), first
        case "GELU":
            return r.op("Gelu", x, approximate="tanh" if r.option("approximate") else "none"), first
        case "LEAKY_RELU":
            return r.op("LeakyRelu", x, alpha=float(r.option("alpha"))), first
        case "RSQRT":
            return r.op("Pow", x, -0.5), first
        case "SQUARE":
            return r.op("Mul", x, x), first
        case code:
            return _clamped(r, x, _LIMITS[code]) if code in _LIMITS else r.op(_UNARY[code], x), first


@_translates(*_BINARY, "SQUARED_DIFFERENCE")
def _binary(r: Reader) -> Made:
    values, first = _as_they_lie(r, slice(None))
    if r.operator.code == "SQUARED_DIFFERENCE":
        difference = r.op("Sub", *values)
        return r.op("Mul", difference, difference), first
    return _activated(r, r.op(_BINARY[r.operator.code], *values)), first


def _window(r: Reader, kernel: Sequence[int]) -> dict[str, Any]:
    strides = [r.option("strideH"), r.option("strideW")]
    dilations = [r.option("dilationHFactor", 1), r.option("dilationWFactor", 1)]
    if min(*kernel, *strides, *dilations) < 1 or r.option("padding") not in (0, 1):
        raise ValueError("its window is impossible")
    axes = zip(r.shape()[1:3], kernel, strides, dilations, strict=True)
    totals = [
        max((size - 1) // s * s + (k - 1) * d + 1 - size, 0) * (r.option("padding") == SAME) for size, k, s, d in axes
    ]
    pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
    return {"kernel_shape": list(kernel), "strides": strides, "pads": pads, "dilations": dilations}


def _bias(r: Reader, index: int, outputs: int) -> list[ir.Value]:
    biases = [r.value(tensor) for tensor in r.operator.inputs[index : index + 1] if tensor]
    if any(dims(bias) != (outputs,) for bias in biases):
        raise ValueError("its bias does not fit its weights")
    return biases


@_translates("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(r: Reader) -> Made:
    x, weight = r.operator.inputs[:2]
    kernel = r.weights(weight, TO_FIRST if r.operator.code == "CONV_2D" else [3, 0, 1, 2])
    (outputs, inputs, *sizes) = dims(kernel)
    channels = r.shape()[3]
    if channels % inputs or outputs % (channels // inputs):
        raise ValueError("its weights do not fit its input")
    operands = r.value(x, first=True), kernel, *_bias(r, 2, outputs)
    return _activated(r, r.op("Conv", *operands, group=channels // inputs, **_window(r, sizes))), True


@_translates("TRANSPOSE_CONV")
def _transposed_convolution(r: Reader) -> Made:
    kernel = r.weights(r.operator.inputs[1], [3, 0, 1, 2])
    strides = [r.option("strideH"), r.option("strideW")]
    befores, afters = [], []
    axes = zip(r.shape(2)[1:3], r.setting(0).tolist()[1:3], dims(kernel)[2:], strides, strict=True)
    for size, output, taps, stride in axes:
        befores.append(max((output - 1) // stride * stride + taps - output, 0) // 2 * (r.option("padding") == SAME))
        afters.append((size - 1) * stride + taps - output - befores[-1])
    if dims(kernel)[0] != r.shape(2)[3]:
        raise ValueError("its weights do not fit its input")
    options = {
        "pads": befores + [max(each, 0) for each in afters],
        "output_padding": [max(-each, 0) for each in afters],
    }
    operands = r.value(r.operator.inputs[2], first=True), kernel, *_bias(r, 3, dims(kernel)[1])
    return _activated(r, r.op("ConvTranspose", *operands, strides=strides, **options)), True


@_translates("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(r: Reader) -> Made:
    window = _window(r, [r.option("filterHeight"), r.option("filterWidth")])
    op_type = "MaxPool" if r.operator.code == "MAX_POOL_2D" else "AveragePool"
    return _activated(r, r.op(op_type, r.value(r.operator.inputs[0], first=True), **window)), True


def _reshaped(r: Reader, x: ir.Value, shape: Sequence[int]) -> ir.Value:
    result = r.op("Reshape", x, list(shape))
    if math.prod(dims(result)) != math.prod(dims(x)):
        raise ValueError("its new shape has another number of elements")
    return result


@_translates("FULLY_CONNECTED")
def _fully_connected(r: Reader) -> Made:
    if r.option("weightsFormat"):
        raise NotImplementedError
    x, weight = map(r.value, r.operator.inputs[:2])
    outputs, inputs = dims(weight)
    rows = x if dims(x)[1:] == (inputs,) else _reshaped(r, x, [-1, inputs])
    result = _activated(r, r.op("Gemm", rows, weight, *_bias(r, 2, outputs), transB=1))
    keeps_axes = r.option("keepNumDims") and rows is not x
    return _reshaped(r, result, [*dims(x)[:-1], outputs]) if keeps_axes else result, False


@_translates("BATCH_MATMUL")
def _batched_product(r: Reader) -> Made:
    def side(index: int, option: str) -> ir.Value:
        count = len(r.shape(index))
        return r.weights(
            r.operator.inputs[index], [*range(count - 2), count - 1, count - 2] if r.option(option) else None
        )

    return r.op("MatMul", side(0, "adjX"), side(1, "adjY")), False


@_translates("L2_NORMALIZATION", "LOG_SOFTMAX", "SOFTMAX")
def _along_channels(r: Reader) -> Made:
    (x,), first = _as_they_lie(r)
    op_type = {"L2_NORMALIZATION": "LpNormalization", "LOG_SOFTMAX": "LogSoftmax"}.get(r.operator.code, "Softmax")
    x = x if r.option("beta", 1) == 1 else r.op("Mul", x, float(r.option("beta")))
    return r.op(op_type, x, axis=1 if first else -1), first


@_translates(*_REDUCTIONS)
def _reduction(r: Reader) -> Made:
    axes = sorted({range(len(r.shape()))[axis] for axis in r.setting(1).ravel()})
    keeps = bool(r.option("keepDims"))
    first = r.has_channels_first(r.operator.inputs[:1]) and (keeps or axes == [1, 2])
    x = r.value(r.operator.inputs[0], first=first)
    axes = [_axis(axis, len(r.shape()), first) for axis in axes]
    return r.op(_REDUCTIONS[r.operator.code], x, axes, keepdims=int(keeps), noop_with_empty_axes=1), first and keeps


@_translates("ARG_MAX", "ARG_MIN")
def _arg_extreme(r: Reader) -> Made:
    op_type = "ArgMax" if r.operator.code == "ARG_MAX" else "ArgMin"
    wanted = real_type(r.operator.outputs[0])
    result = r.op(op_type, r.value(r.operator.inputs[0]), axis=r.setting(1).item(), keepdims=0)
    return result if wanted == result.dtype else r.op("Cast", result, to=wanted), False


@_translates("EXPAND_DIMS", "RESHAPE", "SHAPE", "SQUEEZE")
def _reshape(r: Reader) -> Made:
    if r.operator.code == "SHAPE":
        return r.op("Cast", list(r.shape()), to=real_type(r.operator.outputs[0])), False
    x = r.value(r.operator.inputs[0])
    if r.operator.code == "EXPAND_DIMS":
        return r.op("Unsqueeze", x, [r.setting(1).item()]), False
    if r.operator.code == "SQUEEZE":
        return r.op("Squeeze", x, list(r.option("squeezeDims", ())) or None), False
    has_tensor = any(r.operator.inputs[1:]) and len(r.shape(1)) == 1
    return _reshaped(r, x, (r.setting(1) if has_tensor else np.asarray(r.option("newShape", ()))).tolist()), False


@_translates("TRANSPOSE")
def _transpose(r: Reader) -> Made:
    order = [range(len(r.shape()))[axis] for axis in r.setting(1)]
    return r.op("Transpose", r.value(r.operator.inputs[0]), perm=order), False


@_translates("CONCATENATION")
def _concatenation(r: Reader) -> Made:
    values, first = _as_they_lie(r, slice(None))
    return _activated(r, r.op("Concat", *values, axis=_axis(r.option("axis"), len(r.shape()), first))), first


@_translates("PACK")
def _pack(r: Reader) -> Made:
    parts = (r.op("Unsqueeze", r.value(tensor), [r.option("axis")]) for tensor in r.operator.inputs)
    return r.op("Concat", *parts, axis=r.option("axis")), False


@_translates("SPLIT", "SPLIT_V")
def _split(r: Reader) -> Made:
    data, along, count = *((1, 0) if r.operator.code == "SPLIT" else (0, 2)), len(r.operator.outputs)
    (x,), first = _as_they_lie(r, slice(data, data + 1))
    axis = _axis(r.setting(along).item(), len(dims(x)), first)
    sizes = [dims(x)[axis] // count] * count if data else r.setting(1).tolist()
    sizes = [dims(x)[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return r.multi_op("Split", count, x, sizes, axis=axis), first


@_translates("UNPACK")
def _unpack(r: Reader) -> Made:
    count = len(r.operator.outputs)
    axis = r.option("axis")
    parts = r.multi_op("Split", count, r.value(r.operator.inputs[0]), [1] * count, axis=axis)
    return [r.op("Squeeze", part, [axis]) for part in parts], False


@_translates("MIRROR_PAD", "PAD", "PADV2")
def _pad(r: Reader) -> Made:
    if r.option("mode"):  # ONNX has no padding that repeats the edge and then mirrors.
        raise NotImplementedError
    (x,), first = _as_they_lie(r)
    amounts = r.setting(1)[TO_FIRST if first else slice(None)]
    fill = None
    if r.operator.code == "PADV2" and (tensor := r.operator.inputs[2]):
        weight = tensor.weight()
        fill = (weight.real() if weight else r.setting(2)).reshape(())
    mode = "reflect" if r.operator.code == "MIRROR_PAD" else "constant"
    return r.op("Pad", x, amounts.T.ravel().tolist(), fill, mode=mode), first


@_translates("SLICE", "STRIDED_SLICE")
def _slice(r: Reader) -> Made:
    shape = r.shape()
    starts = r.setting(1).tolist()
    ends = r.setting(2).tolist()
    if r.operator.code == "SLICE":
        pairs = zip(starts, ends, strict=True)
        keys: list[Any] = [slice(start, None if size == -1 else start + size) for start, size in pairs]
    else:
        keys = [
            _key(r, index, *each) for index, each in enumerate(zip(starts, ends, r.setting(3).tolist(), strict=True))
        ]
    wanted = np.broadcast_to(False, shape)[tuple(keys)].shape
    keys = [key for key in keys if key is not None]
    at = keys.index(...) if ... in keys else len(keys)
    keys[at : at + 1] = [slice(None)] * (len(shape) - len(keys) + (... in keys))
    first = r.has_channels_first(r.operator.inputs[:1]) and len(wanted) == 4 and all(isinstance(k, slice) for k in keys)
    spans = [
        range(size)[key if isinstance(key, slice) else slice(key, key + 1 or None)]
        for size, key in zip(shape, keys, strict=True)
    ]
    stops = [span.stop if span.stop >= 0 else -(2**62) for span in spans]
    axes = [_axis(axis, len(shape), first) for axis in range(len(shape))]
    x = r.value(r.operator.inputs[0], first=first)
    result = r.op("Slice", x, [span.start for span in spans], stops, axes, [span.step for span in spans])
    return result if first or dims(result) == wanted else _reshaped(r, result, wanted), first


def _key(r: Reader, index: int, start: int, end: int, step: int) -> object:
    """One entry of a strided slice, as NumPy would spell it."""

    def has(mask: str) -> bool:
        return bool(r.option(f"{mask}Mask") >> index & 1)

    if has("ellipsis") or has("newAxis"):
        return ... if has("ellipsis") else None
    if has("shrinkAxis"):
        return 0 if has("begin") else start
    return slice(None if has("begin") else start, None if has("end") else end + start * r.option("offset"), step)


@_translates("GATHER", "TILE")
def _gather_or_tile(r: Reader) -> Made:
    x = r.value(r.operator.inputs[0])
    if r.operator.code == "TILE":
        return r.op("Tile", x, r.setting(1).tolist()), False
    if r.option("batchDims"):
        raise NotImplementedError
    return r.op("Gather", x, r.value(r.operator.inputs[1]), axis=r.option("axis")), False


@_translates("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _blocks(r: Reader) -> Made:
    op_type = "DepthToSpace" if r.operator.code == "DEPTH_TO_SPACE" else "SpaceToDepth"
    return r.op(op_type, r.value(r.operator.inputs[0], first=True), blocksize=r.option("blockSize")), True


@_translates("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def _resize(r: Reader) -> Made:
    x = r.value(r.operator.inputs[0], first=True)
    positions = "align_corners" if r.option("alignCorners") else "half_pixel" if r.option("halfPixelCenters") else None
    options = {
        "mode": "linear" if r.operator.code == "RESIZE_BILINEAR" else "nearest",
        "coordinate_transformation_mode": positions or "asymmetric",
        "nearest_mode": "round_prefer_ceil" if positions else "floor",
    }
    return r.op("Resize", x, None, None, [*dims(x)[:2], *r.setting(1).tolist()], **options), True
