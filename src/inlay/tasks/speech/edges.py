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

_CACHE = Encoding.centred_uint8(1)  # Conditioning has brought every channel to within -1 and 1.
_LOGITS = Encoding(np.float32(interface.LOGIT_STEP), np.uint16(interface.LOGIT_ZERO_POINT))


def with_its_encoding(edge: TensorSpec) -> TensorSpec:
    """An input or output, with the scale and the zero point that its integers have, if it is quantized."""
    if edge.dtype not in ("uint8", "uint16"):
        return edge
    scale, zero_point = (_LOGITS if edge.name == interface.LOGITS else _CACHE).parameters
    return replace(edge, integers=Integers(edge.dtype, float(scale), int(zero_point)))


def narrow_edges(model: ir.Model, *, as_integers: bool) -> dict[str, Encoding]:
    """Change the model in place, to take and give integers or else fp16. Returns the encodings that follow."""
    graph = model.graph
    builder = GraphBuilder(graph)
    encodings = {}

    def converted(value: ir.Value, name: str, encoding: Encoding, beside: ir.Node) -> ir.Value:
        """A float tensor in its narrow type, or a narrow one in float."""
        narrows = value.dtype == ir.DataType.FLOAT
        to = ir.DataType.FLOAT if not narrows else encoding.dtype if as_integers else ir.DataType.FLOAT16
        if as_integers:
            named = zip(("scale", "zero_point"), encoding.parameters, strict=True)
            parameters = (builder.constant(f"{kind}{encoding.bits}", np.asarray(each)) for kind, each in named)
            result = builder.op("QuantizeLinear" if narrows else "DequantizeLinear", name, value, *parameters)
        else:
            result = builder.op("Cast", name, value, to=to)
        result.type = ir.TensorType(to)
        result.shape = value.shape
        graph[-1].meta[ORIGIN] = origin(beside)
        return result

    def restore(stored: ir.Value, readers: Sequence[tuple[ir.Node, int]]) -> None:
        real = converted(stored, f"{stored.name}.real", _CACHE, readers[0][0])
        for reader, index in readers:
            reader.replace_input_with(index, real)
        encodings[name_of(real)] = _CACHE

    for value in graph.inputs:
        if value.name not in (interface.FEATURES, interface.TOKEN, interface.POSITION):
            value.type = ir.TensorType(_CACHE.dtype if as_integers else ir.DataType.FLOAT16)
            restore(value, list(value.uses()))
    for index, value in enumerate(list(graph.outputs)):
        name = name_of(value)
        maker = value.producer()
        assert maker is not None
        value.name = f"{name}.real"
        encodings[value.name] = encoding = _LOGITS if name == interface.LOGITS else _CACHE
        graph.outputs[index] = converted(value, name, encoding, maker)
        if as_integers and encoding is _CACHE:  # They are rounded before they are moved, which then costs half.
            while moving := made_by(value, "Reshape") or made_by(value, "Transpose"):
                value = operand(moving)
            readers = list(value.uses())
            restore(converted(value, f"{name}.rounded", _CACHE, maker), readers)
    graph.sort()
    for node in graph:
        if node.op_type in ("Concat", "Reshape", "Transpose") and operand(node).name in encodings:
            encodings[name_of(node.outputs[0])] = _CACHE
    return encodings if as_integers else {}
