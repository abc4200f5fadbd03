"""Quantize TFLite's fused recurrent layers, the LSTM and the SVDF."""

import math
from dataclasses import replace

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import Parameters
from inlay.tflite.objects import Operator, Tensor
from inlay.tflite.state import BIASES, CELL_STATE, HIDDEN_STATE, INPUT_WEIGHTS, RECURRENT_WEIGHTS
from inlay.tflite.writer import Writer

# LiteRT needs 9 of a cell's 15 bits after the point, which leaves this many before it.
_MOST_CELL_BITS = 6
_LARGEST_BIAS = 2**30
_GATES = 4


def integer_lstm(operator: Operator, x: Tensor, result: Tensor, writer: Writer) -> Operator:
    """TFLite's form with 8-bit weights, inputs and hidden state, and a 16-bit cell whose scale is a power of two."""
    input_scale = _scale(x)
    float_biases = [_data(tensor) for tensor in operator.inputs[BIASES]]

    input_weights = []
    for tensor, bias in zip(operator.inputs[INPUT_WEIGHTS], float_biases, strict=True):
        # The bias is held in steps of the product of the two scales, and must fit in 32 bits.
        least_scale = _peak(bias) / input_scale / _LARGEST_BIAS
        input_weights.append(_int8_weights(writer, _data(tensor), least_scale))
    recurrent_weights = [_int8_weights(writer, _data(tensor)) for tensor in operator.inputs[RECURRENT_WEIGHTS]]
    biases = []
    for bias, weights in zip(float_biases, input_weights, strict=True):
        biases.append(_symmetric(writer, bias, input_scale * _scale(weights), "int32"))

    inputs: list[Tensor | None] = [x, *operator.inputs[1:]]
    inputs[INPUT_WEIGHTS] = input_weights
    inputs[RECURRENT_WEIGHTS] = recurrent_weights
    inputs[BIASES] = biases
    inputs[HIDDEN_STATE] = _state(writer, inputs[HIDDEN_STATE], result.encoding)
    inputs[CELL_STATE] = _state(writer, inputs[CELL_STATE], _cell_encoding(operator))

    gates = [Tensor(writer.fresh_name("gate"), "float32", (0,)) for _ in range(_GATES)]
    hidden = replace(result, name=writer.fresh_name("hidden"), shape=(0,))
    return replace(operator, inputs=inputs, outputs=[result], intermediates=[*gates, hidden], version=1)


def _cell_encoding(lstm: Operator) -> Parameters:
    """Even at its coarsest the cell's step is below the hidden state's, so its limit serves as its range."""
    limit = lstm.options.get("cellClip") or math.inf
    limit = min(max(limit, 1), 2**_MOST_CELL_BITS)
    bits_before_the_point = math.ceil(math.log2(limit))
    return np.float32(2 ** (bits_before_the_point - 15)), np.int16(0)


def integer_svdf(operator: Operator, x: Tensor, result: Tensor, writer: Writer) -> Operator:
    """The form that LiteRT and firmware both have: 8-bit feature weights, and 16-bit time weights and state."""
    assert x.encoding is not None
    assert result.encoding is not None
    feature_weights = _data(operator.inputs[1])
    time_weights = _data(operator.inputs[2])
    units = result.shape[-1]
    if operator.has_input(3):
        bias = _data(operator.inputs[3])
    else:
        bias = np.zeros(units, np.float32)

    # The state has room for any input, and the time weights are coarse enough for their sums to fit in 32 bits.
    low, high = Encoding(*x.encoding).span
    largest_input = max(abs(low), abs(high))
    state_scale = largest_input * _peak(np.abs(feature_weights).sum(axis=1)) / 32767
    largest_sum = _peak(np.abs(time_weights).reshape(units, -1).sum(axis=1))
    time_scale = max(largest_sum / 2**14, _peak(bias) / state_scale / _LARGEST_BIAS)
    inputs: list[Tensor | None] = [
        x,
        _int8_weights(writer, feature_weights),
        _symmetric(writer, time_weights, time_scale, "int16"),
        _symmetric(writer, bias, state_scale * time_scale, "int32"),
        _state(writer, operator.inputs[4], (np.float32(state_scale), np.int16(0))),
    ]

    # Its Relu is no more than the lower end of its result's range, so that range must start at 0.
    _, zero_point = result.encoding
    if zero_point != -128:
        largest_result = max(Encoding(*result.encoding).span.high, 1e-6)
        result = writer.tensor(result.shape, (np.float32(largest_result / 255), np.int8(-128)))
    return replace(operator, inputs=inputs, outputs=[result], version=3)


def _int8_weights(writer: Writer, array: Floats, least_scale: float = 0) -> Tensor:
    return _symmetric(writer, array, max(_peak(array) / 127, least_scale), "int8")


def _symmetric(writer: Writer, array: Floats, scale: float, dtype: str) -> Tensor:
    encoding = np.float32(scale), np.dtype(dtype).type(0)
    return Tensor.encoded(writer.fresh_name("weights"), array.shape, encoding, array.astype(np.float64))


def _state(writer: Writer, float_state: Tensor | None, encoding: Parameters | None) -> Tensor:
    assert float_state is not None
    return replace(writer.tensor(float_state.shape, encoding, "state"), is_variable=True)


def _data(tensor: Tensor | None) -> Floats:
    assert tensor is not None
    assert tensor.data is not None
    return tensor.data


def _scale(tensor: Tensor) -> float:
    assert tensor.scale is not None
    return float(tensor.scale.item())


def _peak(array: Floats) -> float:
    """The largest magnitude, but never 0, as scales are made from it."""
    return max(float(np.abs(array).max(initial=0)), 1e-12)
