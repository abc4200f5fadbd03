"""Write the operators that were passed through: as they came, or in integers where they have state and are float."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.layout import plain
from inlay.graph.quantized import Parameters
from inlay.graph.values import PASSED_THROUGH, constant, operand, operands, rank
from inlay.tflite.objects import Flatbuffer, Operator, Tensor
from inlay.tflite.read import with_float_weights
from inlay.tflite.recurrent import integer_lstm, integer_svdf
from inlay.tflite.state import LSTM, Variable, accesses, is_quantizable_layer, quantizable_variables
from inlay.tflite.writer import IN_FLOAT, Writer


class UntouchedWriter:
    def __init__(self, writer: Writer, source: Flatbuffer | None) -> None:
        self._writer = writer
        self._source = source or Flatbuffer([], [], [])
        self._variables = quantizable_variables(self._source)
        self._variable_encodings: dict[Variable, Parameters] = {}

    def write(self, node: ir.Node) -> None:
        writer = self._writer
        operator: Operator = node.meta[PASSED_THROUGH]
        values = dict(zip(operator.computed_inputs, operands(node), strict=True))
        constants = {}
        for tensor, value in values.items():
            if value.const_value is not None:
                constants[tensor] = _folded(tensor, value)
        operator = with_float_weights(operator.substituted(constants))

        if writer.bits != IN_FLOAT and is_quantizable_layer(operator):
            written = self._quantized_layer(operator, node)
        else:
            written = self._connected(operator, node, values)
        writer.add(written)
        for value, tensor in zip(node.outputs, written.outputs, strict=False):
            writer.held[value] = tensor, plain(rank(value))

    def subgraphs(self) -> list[Flatbuffer]:
        """The source's further subgraphs, in which each variable that was quantized starts from integers."""
        graphs = []
        for graph in self._source.subgraphs:
            replacements = {}
            for variable, assignment in accesses(graph):
                encoding = self._variable_encodings.get(variable)
                if encoding is None:
                    continue
                initial = assignment.inputs[1]
                if initial is not None:
                    quantized = Tensor.encoded(initial.name, initial.shape, encoding, initial.data)
                    replacements[assignment] = assignment.substituted({initial: quantized})
            operators = [replacements.get(operator, operator) for operator in graph.operators]
            graphs.append(replace(graph, operators=operators))
        return graphs

    def _quantized_layer(self, operator: Operator, node: ir.Node) -> Operator:
        for tensor in operator.given_inputs:
            if tensor.data is not None and not np.isfinite(tensor.data).all():
                raise InputError(f'a weight of node "{operator.origin}" is not finite.', "convert sound weights")
        writer = self._writer
        x = writer.read(operand(node), plain(rank(operand(node))))
        result = writer.tensor(operator.outputs[0].shape, writer.encoding(node.outputs[0]))
        if operator.code == LSTM:
            return integer_lstm(operator, x, result, writer)
        return integer_svdf(operator, x, result, writer)

    def _connected(self, operator: Operator, node: ir.Node, values: dict[Tensor, ir.Value]) -> Operator:
        """The operator with the new file's tensors in the place of the source's. `values` has those of its inputs."""
        quantized = self._quantized_variable(operator, node)
        replacements = {}
        for tensor in operator.computed_inputs:
            replacements[tensor] = self._read(values[tensor], quantized.get(tensor, tensor))
        for tensor in operator.outputs:
            replacements[tensor] = replace(quantized.get(tensor, tensor), name=self._writer.fresh_name("out"))
        return operator.substituted(replacements)

    def _quantized_variable(self, operator: Operator, node: ir.Node) -> dict[Tensor, Tensor]:
        """The integer form of the tensor that the operator reads from a float variable, or assigns to one."""
        variable = self._variables.get(operator.origin)
        if variable is None or self._writer.bits == IN_FLOAT:
            return {}
        tensor = operator.activations[-1]
        if operator.outputs:
            value = node.outputs[0]
        else:
            value = operands(node)[-1]
        own_encoding = self._writer.encoding(value)
        assert own_encoding is not None
        encoding = self._variable_encodings.setdefault(variable, own_encoding)
        return {tensor: Tensor.encoded(tensor.name, tensor.shape, encoding)}

    def _read(self, value: ir.Value, wanted: Tensor) -> Tensor:
        """The value in the shape, type and encoding that the operator takes."""
        writer = self._writer
        tensor, held_order = writer.held[value]
        order = plain(rank(value))
        if tensor.shape != wanted.shape or held_order != order:
            tensor = writer.arranged(value, tensor, held_order, order)
        if wanted.encoding:
            return writer.encoded(tensor, wanted.encoding)
        if wanted.dtype == "float32":
            return writer.dequantized(tensor)
        if tensor.dtype != wanted.dtype:  # The writer holds all indices in 32 bits.
            return writer.op("CAST", [tensor], Tensor(writer.fresh_name("cast"), wanted.dtype, tensor.shape))
        return tensor


def _folded(tensor: Tensor, value: ir.Value) -> Tensor:
    """An operand that the file computes from constants, such as weights that it holds in float16."""
    array = constant(value)
    assert array is not None
    if tensor.encoding:
        return Tensor.encoded(tensor.name, array.shape, tensor.encoding, array)
    return Tensor.constant(tensor.name, array.astype(tensor.dtype))
