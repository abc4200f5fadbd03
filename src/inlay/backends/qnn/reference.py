"""Make a graph compute on the CPU as the HTP would: in fp16 where it says so, and with 32-bit integers.

Left alone, ONNX Runtime computes fp16 operators in float32 and drops the rounding between them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay.backends.cpu.onnx_session import REFERENCE_SETTINGS, OnnxSession, session_options
from inlay.graph.builder import constant_value
from inlay.graph.values import attribute, made_by, name_of, results
from inlay.quantize.qdq import LARGEST_HALF

_HALF = ir.DataType.FLOAT16


class _Step(NamedTuple):
    """An operator that a tensor passes through, as its first operand."""

    op_type: str
    other_operands: Sequence[ir.Value]
    attributes: Mapping[str, ir.DataType]


def as_on_the_htp(model: ir.Model, *, narrows_integers: bool = True) -> bool:
    """Change the model in place, and say whether there was anything to change."""
    graph = model.graph
    in_fp16 = _results_of_type(graph, _HALF)
    in_int64 = _results_of_type(graph, ir.DataType.INT64)
    in_int64 += [value for value in graph.inputs if value.dtype == ir.DataType.INT64]
    fp16_constants = [value for value in graph.initializers.values() if value.dtype == _HALF]
    if in_fp16:
        _round_to_fp16(graph, in_fp16)
    for value in fp16_constants:
        _pass_through(graph, value, [_cast(ir.DataType.FLOAT)])
    if narrows_integers:
        for value in in_int64:
            _pass_through(graph, value, [_cast(ir.DataType.INT32), _cast(ir.DataType.INT64)])
    return bool(in_fp16 or in_int64)


def _round_to_fp16(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    """Compute these fp16 tensors in float32, and round each of them to fp16 and back."""
    # The emulator saturates further out, and a device may give infinity. Either way the value is lost from here on.
    lowest = constant_value(graph, "half_limit-1", np.float32(-LARGEST_HALF))
    highest = constant_value(graph, "half_limit+1", np.float32(LARGEST_HALF))
    rounding = [_Step("Clip", (lowest, highest), {}), _cast(_HALF), _cast(ir.DataType.FLOAT)]
    fp16_outputs = [index for index, value in enumerate(graph.outputs) if value in values]
    for value in values:
        producer = value.producer()
        assert producer is not None
        if attribute(producer, "to") == _HALF:
            producer.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        value.type = ir.TensorType(ir.DataType.FLOAT)
        _pass_through(graph, value, rounding)
    for index in fp16_outputs:
        _give_in_fp16(graph, index)


def _cast(to: ir.DataType) -> _Step:
    return _Step("Cast", (), {"to": to})


def _results_of_type(graph: ir.Graph, dtype: ir.DataType) -> list[ir.Value]:
    values = []
    for node in graph:
        for value in results(node):
            if _type_of(value) == dtype:
                values.append(value)
    return values


def _type_of(value: ir.Value) -> ir.DataType | None:
    cast = made_by(value, "Cast")
    if cast:
        return ir.DataType(attribute(cast, "to"))
    return value.dtype


def _pass_through(graph: ir.Graph, value: ir.Value, steps: Sequence[_Step]) -> None:
    """Let all that read the tensor, the graph's caller too, read it after these operators."""
    readers = list(value.uses())
    name = name_of(value)
    nodes = []
    last = value
    for number, step in enumerate(steps):
        result = ir.Value(name=f"{name}/as_on_chip{number}")
        nodes.append(ir.node(step.op_type, [last, *step.other_operands], dict(step.attributes), outputs=[result]))
        last = result
    producer = value.producer()
    if producer:
        graph.insert_after(producer, nodes)
    else:
        graph.insert_before(graph[0], nodes)
    for reader, index in readers:
        reader.replace_input_with(index, last)
    if producer and value.is_graph_output():
        last.name, value.name = name, last.name
        last.type = value.type
        last.shape = value.shape
        graph.outputs[graph.outputs.index(value)] = last


def _give_in_fp16(graph: ir.Graph, index: int) -> None:
    wide = graph.outputs[index]
    name = name_of(wide)
    wide.name = f"{name}/in_float"
    narrow = ir.Value(name=name, type=ir.TensorType(_HALF), shape=wide.shape)
    graph.outputs[index] = narrow
    graph.append(ir.node("Cast", [wide], {"to": _HALF}, outputs=[narrow]))


def open_as_on_the_htp(path: Path) -> OnnxSession:
    model = ir.load(path)
    content = None
    if as_on_the_htp(model):
        content = ir.to_proto(model).SerializeToString()
    return OnnxSession(path, session_options(REFERENCE_SETTINGS), content)
