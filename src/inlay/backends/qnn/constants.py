"""Round the constants of any operator for the HTP, each as its role asks."""

import math

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.operators import MULTIPLIES
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.values import GIVEN_WEIGHT, attribute, constant, operand, optional, origin, weights
from inlay.quantize.compensation import compensated_weight, corrected_bias
from inlay.quantize.rounding import least_scale_for_bias, round_bias
from inlay.rewrite.lower.unit_rows import has_unit_rows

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
    kept = _kept_integers(node, index, bits, input_scales)
    if kept is not None:
        return kept
    if index == 2 and node.op_type in (*MULTIPLIES, *NORMS):
        return round_bias(corrected_bias(node, array), input_scales[0] * input_scales[1])
    if index == 1 and node.op_type in MULTIPLIES:
        least_for_bias = _least_scale(node, input_scales[0])
        least_for_htp = least_weight_scale(input_scales[0].min(), output_scale)
        return compensated_weight(value, _channel_axis(node, array), np.maximum(least_for_bias, least_for_htp))
    if index == 1 and node.op_type in (*NORMS, "RMSNormalization"):
        if not wide_scales:
            bits = 8
        return _norm_scale(array, bits, float(_least_scale(node, input_scales[0]).max()))

    # The HTP fails on 16-bit slopes for each channel.
    if node.op_type == "PRelu" and index == 1 and array.size > 1:
        bits = 8
    if node.op_type == "Gather":
        return _round_table(node, value, bits)
    return _round_whole(node, value, bits)


def _kept_integers(node: ir.Node, index: int, bits: int, input_scales: list[Floats]) -> QuantizedWeight | None:
    """The integers in which the constant came, if the HTP can use them in this role."""
    given: QuantizedWeight | None = operand(node, index).meta.get(GIVEN_WEIGHT)
    if given is None or (given.scale <= 0).any():
        return None
    if index == 2 and node.op_type in (*MULTIPLIES, *NORMS):
        # A bias counts in steps of the product of its layer's two scales, and either of those may have changed.
        steps = input_scales[0] * input_scales[1]
        fits = given.scale.size == steps.size and np.allclose(given.scale.ravel(), steps.ravel(), rtol=1e-3, atol=0)
        return given if fits and given.integers.dtype == np.int32 else None
    if given.integers.itemsize > 2:
        return None
    if index != 1 or node.op_type not in MULTIPLIES:
        # Any other constant is an operand like an activation, and so is unsigned. Only a table may be narrower.
        fits = 8 * given.integers.itemsize == bits or node.op_type == "Gather"
        return given.unsigned() if fits and given.axis is None else None
    if given.axis is None:
        return given
    if given.axis != _channel_axis(node, given.integers):
        return None
    return given.as_symmetric_int8()


def _round_table(node: ir.Node, table: ir.Value, bits: int) -> QuantizedWeight:
    """A table can be most of a model, and the search for a precision asks for it dozens of times, so it is kept."""
    tensor = table.const_value
    assert tensor is not None
    if has_unit_rows(table):
        bits = 8
    key = f"in {bits} bits"
    if key not in tensor.meta:
        tensor.meta[key] = _round_whole(node, table, bits)
    rounded: QuantizedWeight = tensor.meta[key]
    return rounded


def _round_whole(node: ir.Node, value: ir.Value, bits: int) -> QuantizedWeight:
    """Round a constant with one scale, which holds a single number or whole numbers exactly."""
    array = weights(value)
    if array.size == 1 and 0 < abs(array.item()) < np.inf:
        return _in_encoding(array, _exact_encoding(array.item(), bits))
    low = float(array.min())
    high = float(array.max())
    if not math.isfinite(high - low):
        raise InputError(
            f'constant "{value.name}" of node "{origin(node)}" holds an infinity, which cannot be quantized.',
            'give that node precision = "fp16" or place = "cpu" in a --recipe',
        )
    exact = None
    if (array == np.rint(array)).all():
        exact = Encoding.for_whole_numbers(bits, low, high)
    return _in_encoding(array, exact or Encoding.unsigned(bits, low, high))


def _exact_encoding(number: float, bits: int) -> Encoding:
    """An encoding that holds one number however small it is, with 0 at one end and the number at the other."""
    highest_code = 2**bits - 1
    zero_point = highest_code if number < 0 else 0
    return Encoding.of_numbers(abs(number) / highest_code, zero_point, bits)


def _in_encoding(array: Floats, encoding: Encoding) -> QuantizedWeight:
    return QuantizedWeight(encoding.quantize(array), np.asarray(encoding.scale), np.asarray(encoding.zero_point))


def _norm_scale(array: Floats, bits: int, least_scale: float) -> QuantizedWeight:
    low = min(float(array.min()), 0)
    high = float(array.max())
    if bits == 8:
        return _in_encoding(array, Encoding.unsigned(8, low, max(high, low + least_scale * 255)))
    # At 16 bits the HTP takes only a centred scale.
    peak = max(-low, high)
    scale = max(peak / 32767, least_scale, 1e-12)
    return _in_encoding(array, Encoding(np.float32(scale), np.uint16(32768)))


def _channel_axis(node: ir.Node, weight: Floats) -> int | None:
    if node.op_type == "Conv":
        return 0
    if node.op_type == "ConvTranspose":
        if attribute(node, "group", 1) == 1:
            return 1
        return None
    if weight.ndim != 2:
        return None
    if attribute(node, "transB", 0):
        return 0
    return 1


def _least_scale(node: ir.Node, input_scale: Floats) -> Floats:
    """The least scale of the weights at which the node's bias, if it has one, still fits."""
    if node.op_type in (*MULTIPLIES, *NORMS):
        bias = constant(optional(node, 2))
        if bias is not None:
            return least_scale_for_bias(bias, input_scale.max())
    return np.zeros((), np.float32)
