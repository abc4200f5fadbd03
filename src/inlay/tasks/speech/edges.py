"""Let the keys, the values and the logits cross the graphs' edges as the chip holds them.

Every token reads all the keys and values again, and to widen its logits would take as long as to compute them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.graph.encodings import Encoding
from inlay.graph.tensors import Integers, TensorSpec
from inlay.graph.values import ORIGIN, made_by, name_of, operand, origin
from inlay.models.whisper import interface

# Conditioning has brought every channel to within -1 and 1.
_CACHE = Encoding.centred_uint8(1)
_LOGITS = Encoding(np.float32(interface.LOGIT_STEP), np.uint16(interface.LOGIT_ZERO_POINT))


def with_its_encoding(edge: TensorSpec) -> TensorSpec:
    """An input or output, with the scale and the zero point that its integers have, if it is quantized."""
    if edge.dtype not in ("uint8", "uint16"):
        return edge
    scale, zero_point = _encoding_of(edge.name).parameters
    return replace(edge, integers=Integers(edge.dtype, float(scale), int(zero_point)))


def narrow_edges(model: ir.Model, *, as_integers: bool) -> dict[str, Encoding]:
    """Change the model in place, to take and give integers or else fp16. Returns the encodings that follow."""
    graph = model.graph
    edges = _EdgeWriter(graph, as_integers=as_integers)
    for value in graph.inputs:
        if value.name not in (interface.FEATURES, interface.TOKEN, interface.POSITION):
            edges.narrow_input(value)
    for index in range(len(graph.outputs)):
        edges.narrow_output(index)
    graph.sort()
    if not as_integers:
        return {}
    encodings = edges.encodings
    for node in graph:
        if node.op_type in ("Concat", "Reshape", "Transpose") and operand(node).name in encodings:
            encodings[name_of(node.outputs[0])] = _CACHE
    return encodings


def _encoding_of(edge_name: str) -> Encoding:
    if edge_name == interface.LOGITS:
        return _LOGITS
    return _CACHE


class _EdgeWriter:
    """Adds the conversions at a graph's edges, and gathers the encodings of the float tensors beside them."""

    def __init__(self, graph: ir.Graph, *, as_integers: bool) -> None:
        self._graph = graph
        self._builder = GraphBuilder(graph)
        self._as_integers = as_integers
        self.encodings: dict[str, Encoding] = {}

    def narrow_input(self, value: ir.Value) -> None:
        value.type = ir.TensorType(self._narrow_type(_CACHE))
        self._widen_for(value, list(value.uses()))

    def narrow_output(self, index: int) -> None:
        value = self._graph.outputs[index]
        name = name_of(value)
        producer = value.producer()
        assert producer is not None
        encoding = _encoding_of(name)
        value.name = f"{name}.real"
        self.encodings[value.name] = encoding
        self._graph.outputs[index] = self._converted(value, name, encoding, producer)
        if self._as_integers and encoding is _CACHE:
            # Keys and values are rounded before they are moved, which then costs half.
            while moving := made_by(value, "Reshape") or made_by(value, "Transpose"):
                value = operand(moving)
            readers = list(value.uses())
            rounded = self._converted(value, f"{name}.rounded", _CACHE, producer)
            self._widen_for(rounded, readers)

    def _widen_for(self, narrow: ir.Value, readers: Sequence[tuple[ir.Node, int]]) -> None:
        """Give these readers the keys or values in float."""
        first_reader, _ = readers[0]
        real = self._converted(narrow, f"{narrow.name}.real", _CACHE, first_reader)
        for reader, index in readers:
            reader.replace_input_with(index, real)
        self.encodings[name_of(real)] = _CACHE

    def _narrow_type(self, encoding: Encoding) -> ir.DataType:
        if self._as_integers:
            return encoding.dtype
        return ir.DataType.FLOAT16

    def _converted(self, value: ir.Value, name: str, encoding: Encoding, beside: ir.Node) -> ir.Value:
        """A float tensor in its narrow type, or a narrow one in float. The new node counts as part of `beside`."""
        if value.dtype == ir.DataType.FLOAT:
            operator = "QuantizeLinear"
            result_type = self._narrow_type(encoding)
        else:
            operator = "DequantizeLinear"
            result_type = ir.DataType.FLOAT
        if self._as_integers:
            scale, zero_point = encoding.parameters
            scale_constant = self._builder.constant(f"scale{encoding.bits}", np.asarray(scale))
            zero_point_constant = self._builder.constant(f"zero_point{encoding.bits}", np.asarray(zero_point))
            result = self._builder.op(operator, name, value, scale_constant, zero_point_constant)
        else:
            result = self._builder.op("Cast", name, value, to=result_type)
        result.type = ir.TensorType(result_type)
        result.shape = value.shape
        self._graph[-1].meta[ORIGIN] = origin(beside)
        return result
