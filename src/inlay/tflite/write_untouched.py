"""Write the operators that were passed through: as they came, or in integers where they have state and are float."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.graph.layout import plain
from inlay.graph.quantized import Parameters
from inlay.graph.values import PASSED_THROUGH, constant, operand, operands, rank
from inlay.tflite import state
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.read import with_float_weights
from inlay.tflite.writer import IN_FLOAT, Writer

_MOST_CELL_BITS = 6  # before the point. LiteRT needs 9 of a cell's 15 after it.
_LARGEST_BIAS = 2**30


class UntouchedWriter:
    def __init__(self, writer: Writer, source: Flatbuffer | None) -> None:
        self._w = writer
        self._source = source or Flatbuffer([], [], [])
        self._variables = state.quantizable_variables(self._source)
        self._encodings: dict[state.Variable, Parameters] = {}

    def write(self, node: ir.Node) -> None:
        w = self._w
        operator: Operator = node.meta[PASSED_THROUGH]
        values = dict(zip(operator.computed_inputs, operands(node), strict=True))
        folded = {tensor: _folded(tensor, value) for tensor, value in values.items() if value.const_value is not None}
        operator = with_float_weights(operator.substituted(folded))
        if w.bits != IN_FLOAT and state.is_quantizable_layer(operator):
            if not all(np.isfinite(each.data).all() for each in operator.inputs if each and each.data is not None):
                raise InputError(f'a weight of node "{operator.origin}" is not finite.', "convert sound weights")
            x = w.read(operand(node), plain(rank(operand(node))))
            result = w.tensor(operator.outputs[0].shape, w.encoding(node.outputs[0]))
            written = (_integer_lstm if operator.code == state.LSTM else _integer_svdf)(operator, x, result, w)
        else:
            wanted = self._in_integers(operator, node)
            tensors = {t: self._read(values[t], wanted.get(t, t)) for t in operator.computed_inputs}
            tensors |= {t: replace(wanted.get(t, t), name=w.fresh_name("out")) for t in operator.outputs}
            written = operator.substituted(tensors)
        w.add(written)
        for value, tensor in zip(node.outputs, written.outputs, strict=False):
            w.held[value] = tensor, plain(rank(value))

    def subgraphs(self) -> list[Flatbuffer]:
        """The source's further subgraphs, in which each variable that was quantized starts from integers."""
        graphs = []
        for graph in self._source.subgraphs:
            rounded = {
                each: each.substituted({start: Tensor.encoded(start.name, start.shape, encoding, start.data)})
                for variable, each in state.accesses(graph)
                if (encoding := self._encodings.get(variable)) and (start := each.inputs[1])
            }
            graphs.append(replace(graph, operators=[rounded.get(each, each) for each in graph.operators]))
        return graphs

    def _in_integers(self, operator: Operator, node: ir.Node) -> Mapping[Tensor, Tensor]:
        """What stands for the value that the operator reads from a float variable, or assigns to it."""
        if self._w.bits == IN_FLOAT or (variable := self._variables.get(operator.origin)) is None:
            return {}
        tensor, value = operator.activations[-1], node.outputs[0] if operator.outputs else operands(node)[-1]
        own = self._w.encoding(value)
        assert own is not None
        return {tensor: Tensor.encoded(tensor.name, tensor.shape, self._encodings.setdefault(variable, own))}

    def _read(self, value: ir.Value, wanted: Tensor) -> Tensor:
        """The value in the shape, type and encoding that the operator takes."""
        w = self._w
        tensor, lying = w.held[value]
        if tensor.shape != wanted.shape or lying != plain(rank(value)):
            tensor = w.arranged(value, tensor, lying, plain(rank(value)))
        if wanted.encoding:
            return w.encoded(tensor, wanted.encoding)
        if wanted.dtype == "float32":
            return w.dequantized(tensor)
        if tensor.dtype != wanted.dtype:  # The writer holds all indices in 32 bits.
            return w.op("CAST", [tensor], Tensor(w.fresh_name("cast"), wanted.dtype, tensor.shape))
        return tensor


def _folded(tensor: Tensor, value: ir.Value) -> Tensor:
    """An operand that the file computes from constants, such as weights that it holds in float16."""
    array = constant(value)
    assert array is not None
    if tensor.encoding:
        return Tensor.encoded(tensor.name, array.shape, tensor.encoding, array)
    return Tensor.constant(tensor.name, array.astype(tensor.dtype))


def _floats(tensor: Tensor | None) -> Floats:
    assert tensor is not None
    assert tensor.data is not None
    return tensor.data


def _symmetric(w: Writer, array: Floats, scale: float, dtype: str) -> Tensor:
    encoding = np.float32(scale), np.dtype(dtype).type(0)
    return Tensor.encoded(w.fresh_name("weights"), array.shape, encoding, array.astype(np.float64))


def _scale(tensor: Tensor) -> float:
    assert tensor.scale is not None
    return float(tensor.scale.item())


def _peak(array: Floats) -> float:
    return max(float(np.abs(array).max(initial=0)), 1e-12)


def _state(w: Writer, like: Tensor | None, encoding: Parameters | None) -> Tensor:
    assert like is not None
    return replace(w.tensor(like.shape, encoding, "state"), is_variable=True)


def _integer_lstm(operator: Operator, x: Tensor, result: Tensor, w: Writer) -> Operator:
    """TFLite's form with 8-bit weights, inputs and hidden state, and a 16-bit cell whose scale is a power of two."""

    def rounded(matrices: Sequence[Floats], least_scales: Sequence[float]) -> list[Tensor]:
        pairs = zip(matrices, least_scales, strict=True)
        return [_symmetric(w, matrix, max(_peak(matrix) / 127, least), "int8") for matrix, least in pairs]

    inputs: list[Tensor | None] = [x, *operator.inputs[1:]]
    biases = list(map(_floats, inputs[state.BIASES]))
    least_scales = [_peak(bias) / _scale(x) / _LARGEST_BIAS for bias in biases]
    inputs[state.INPUT_WEIGHTS] = driving = rounded(list(map(_floats, inputs[state.INPUT_WEIGHTS])), least_scales)
    inputs[state.RECURRENT_WEIGHTS] = rounded(list(map(_floats, inputs[state.RECURRENT_WEIGHTS])), [0] * 4)
    inputs[state.BIASES] = [
        _symmetric(w, bias, _scale(x) * _scale(weights), "int32") for bias, weights in zip(biases, driving, strict=True)
    ]
    # Even at its coarsest the cell's step is below the hidden state's, so its limit serves as its range.
    limit = operator.options.get("cellClip") or math.inf
    cell_bits = math.ceil(math.log2(min(max(limit, 1), 2**_MOST_CELL_BITS)))
    inputs[state.HIDDEN_STATE] = _state(w, inputs[state.HIDDEN_STATE], result.encoding)
    inputs[state.CELL_STATE] = _state(w, inputs[state.CELL_STATE], (np.float32(2 ** (cell_bits - 15)), np.int16(0)))
    gates = [Tensor(w.fresh_name("gate"), "float32", (0,)) for _ in range(4)]
    hidden = replace(result, name=w.fresh_name("hidden"), shape=(0,))
    return replace(operator, inputs=inputs, outputs=[result], intermediates=[*gates, hidden], version=1)


def _integer_svdf(operator: Operator, x: Tensor, result: Tensor, w: Writer) -> Operator:
    """The form that LiteRT and firmware both have: 8-bit feature weights, and 16-bit time weights and state."""
    features, times = map(_floats, operator.inputs[1:3])
    units = result.shape[-1]
    bias = _floats(operator.inputs[3]) if operator.inputs[3] else np.zeros(units, np.float32)
    assert x.encoding is not None
    assert result.encoding is not None
    # The state has room for any input, and the time weights are coarse enough for their sums to fit in 32 bits.
    largest_input = max(map(abs, Encoding(*x.encoding).span))
    state_scale = largest_input * _peak(np.abs(features).sum(axis=1)) / 32767
    largest_sum = _peak(np.abs(times).reshape(units, -1).sum(axis=1))
    time_scale = max(largest_sum / 2**14, _peak(bias) / state_scale / _LARGEST_BIAS)
    inputs: list[Tensor | None] = [
        x,
        _symmetric(w, features, _peak(features) / 127, "int8"),
        _symmetric(w, times, time_scale, "int16"),
        _symmetric(w, bias, state_scale * time_scale, "int32"),
        _state(w, operator.inputs[4], (np.float32(state_scale), np.int16(0))),
    ]
    # Its Relu is no more than the lower end of its result's range.
    from_zero = np.float32(max(Encoding(*result.encoding).span.high, 1e-6) / 255), np.int8(-128)
    result = result if result.encoding[1] == from_zero[1] else w.tensor(result.shape, from_zero)
    return replace(operator, inputs=inputs, outputs=[result], version=3)
