"""Round the constants of any operator for the HTP, each as its role asks."""

import math

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.operators import MULTIPLIES
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import GIVEN_WEIGHT, attribute, constant, optional, origin
from inlay.quantize.compensation import compensated_weight, corrected_bias
from inlay.quantize.rounding import least_scale_for_bias, round_bias, round_weight

NORMS = ("GroupNormalization", "InstanceNormalization", "LayerNormalization")


def least_weight_scale(input_scale: float, output_scale: float) -> float:
    """The least safe scale: at 16 bits the HTP writes garbage where the three scales combine to below 2^-24."""
    return 2**-22 * output_scale / input_scale


def round_constant(
    node: ir.Node, index: int, bits: int, input_scales: list[Floats], output_scale: float, wide_scales: bool
) -> QuantizedWeight:
    """Round the node's operand at `index`. `input_scales` are those of the operands before it."""
    value = node.inputs[index]
    array = constant(value)
    assert value is not None
    assert array is not None
    given: QuantizedWeight | None = value.meta.get(GIVEN_WEIGHT)
    if given is not None:
        return given
    if index == 2 and node.op_type in (*MULTIPLIES, *NORMS):
        return round_bias(corrected_bias(node, array), input_scales[0] * input_scales[1])
    if index == 1 and node.op_type in MULTIPLIES:
        least = np.maximum(_least_scale(node, input_scales[0]), least_weight_scale(input_scales[0].min(), output_scale))
        return compensated_weight(value, round_weight(array, _channel_axis(node, array), least))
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
    """The least scale of the weights at which the node's bias, if it has one, still fits."""
    bias = constant(optional(node, 2)) if node.op_type in (*MULTIPLIES, *NORMS) else None
    return np.zeros((), np.float32) if bias is None else least_scale_for_bias(bias, input_scale.max())
