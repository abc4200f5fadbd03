"""Round the constants of any operator, each as its role asks."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import GIVEN_WEIGHT, attribute, constant, optional, origin
from inlay.quantize.encodings import Encoding
from inlay.quantize.weights import least_weight_scale

MULTIPLIES = ("Conv", "ConvTranspose", "Gemm", "MatMul")
NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")
_LARGEST_BIAS = 2**30  # half of int32, which leaves room for the products


def round_constant(
    node: ir.Node, index: int, bits: int, input_scales: list[Floats], output_scale: float, wide_scales: bool
) -> QuantizedWeight:
    """`input_scales` are those of the operands before this one."""
    value = node.inputs[index]
    array = constant(value)
    assert value is not None
    assert array is not None
    given: QuantizedWeight | None = value.meta.get(GIVEN_WEIGHT)
    if given is not None:
        return given
    if index == 2 and node.op_type in (*MULTIPLIES, *NORMS):
        return _bias(array, input_scales[0] * input_scales[1])
    if index == 1 and node.op_type in MULTIPLIES:
        least = np.maximum(_least_scale(node, input_scales[0]), least_weight_scale(input_scales[0].min(), output_scale))
        return _weight(array, _channel_axis(node, array), least)
    if index == 1 and node.op_type in (*NORMS, "RMSNormalization"):
        return _norm_scale(array, bits if wide_scales else 8, float(_least_scale(node, input_scales[0]).max()))
    if node.op_type == "PRelu" and index == 1 and array.size > 1:  # The HTP fails on 16-bit slopes for each channel.
        bits = 8
    if array.size == 1 and 0 < abs(number := array.item()) < np.inf:  # Exact, however small.
        top = np.dtype(f"uint{bits}").type(2**bits - 1)
        return _in_encoding(array, Encoding(np.float32(abs(number) / int(top)), top if number < 0 else top - top))
    low, high = float(array.min()), float(array.max())
    if not math.isfinite(high - low):
        raise InputError(
            f'constant "{value.name}" of node "{origin(node)}" holds an infinity, which cannot be quantized.',
            'give that node precision = "fp16" or place = "cpu" in a --recipe',
        )
    exact = Encoding.for_whole_numbers(bits, low, high) if (array == np.rint(array)).all() else None
    return _in_encoding(array, exact or Encoding.unsigned(bits, low, high))


def _in_encoding(array: Floats, encoding: Encoding) -> QuantizedWeight:
    return QuantizedWeight(encoding.quantize(array), np.asarray(encoding.scale), np.asarray(encoding.zero_point))


def _norm_scale(array: Floats, bits: int, least_scale: float) -> QuantizedWeight:
    low, high = min(float(array.min()), 0), float(array.max())
    if bits == 8:
        return _in_encoding(array, Encoding.unsigned(8, low, max(high, low + least_scale * 255)))
    # At 16 bits the HTP takes only a centred scale.
    return _in_encoding(array, Encoding(np.float32(max(max(-low, high) / 32767, least_scale, 1e-12)), np.uint16(32768)))


def _channel_axis(node: ir.Node, weight: Floats) -> int | None:
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose":
        return 1 if attribute(node, "group", 1) == 1 else None
    return None if weight.ndim != 2 else 0 if attribute(node, "transB", 0) else 1


def _least_scale(node: ir.Node, input_scale: Floats) -> Floats:
    """A bias is held in steps of the input's scale times the weight's, so tiny weights could make it overflow."""
    bias = constant(optional(node, 2)) if node.op_type in (*MULTIPLIES, *NORMS) else None
    return np.asarray(0 if bias is None else np.abs(bias).ravel() / (input_scale.max() * _LARGEST_BIAS), np.float32)


def _weight(array: Floats, axis: int | None, least_scale: Floats) -> QuantizedWeight:
    others = tuple(each for each in range(array.ndim) if each != axis)
    peak = np.maximum(array.max(axis=others), -array.min(axis=others))
    scale = peak / np.float32(127)
    scale = np.asarray(np.maximum(scale, least_scale if least_scale.shape == scale.shape else least_scale.max()))
    steps = array / np.expand_dims(scale, others)
    integers = np.rint(steps, out=steps).astype(np.int8)
    return QuantizedWeight(integers, scale.astype(np.float32), np.zeros(scale.shape, np.int8), axis)


def _bias(array: Floats, scale: Floats) -> QuantizedWeight:
    limits = np.iinfo(np.int32)
    if scale.size > 1:
        array = np.broadcast_to(array, (*array.shape[:-1], scale.size))
    integers = np.rint(array / scale.astype(np.float64)).clip(limits.min, limits.max).astype(np.int32)
    axis = array.ndim - 1 if scale.ndim else None
    return QuantizedWeight(np.asarray(integers), np.asarray(scale, np.float32), np.zeros(scale.shape, np.int32), axis)
