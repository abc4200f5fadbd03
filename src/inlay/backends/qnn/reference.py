"""Make a graph compute on the CPU as the HTP would: in fp16 where it says so, and with 32-bit integers.

Left alone, ONNX Runtime computes fp16 operators in float32 and drops the rounding between them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay.backends.cpu.onnx_session import REFERENCE_SETTINGS, OnnxSession, session_options
from inlay.graph.builder import constant_value
from inlay.graph.values import attribute, made_by, name_of, results
from inlay.quantize.qdq import LARGEST_HALF

_HALF = ir.DataType.FLOAT16


def as_on_the_htp(model: ir.Model, *, narrows_integers: bool = True) -> bool:
    """Change the model in place, and say whether there was anything to change."""
    graph = model.graph
    rounded = [value for node in graph for value in results(node) if _type_of(value) == _HALF]
    narrowed = [value for node in graph for value in results(node) if _type_of(value) == ir.DataType.INT64]
    narrowed += [value for value in graph.inputs if value.dtype == ir.DataType.INT64]
    constants = [value for value in graph.initializers.values() if value.dtype == _HALF]
    # The emulator saturates further out, and a device may give infinity. Either way the value is lost from here on.
    limits = [
        constant_value(graph, f"half_limit{sign:+}", np.float32(sign * LARGEST_HALF)) for sign in (-1, 1) if rounded
    ]
    given_in_fp16 = [index for index, value in enumerate(graph.outputs) if value in rounded]
    for value in rounded:
        maker = value.producer()
        assert maker is not None
        if attribute(maker, "to") == _HALF:
            maker.attributes.add(ir.AttrInt64("to", ir.DataType.FLOAT))
        value.type = ir.TensorType(ir.DataType.FLOAT)
        _pass_through(graph, value, [("Clip", limits, {}), *_casts(_HALF, ir.DataType.FLOAT)])
    for index in given_in_fp16:
        _give_in_fp16(graph, index)
    for value in constants:
        _pass_through(graph, value, _casts(ir.DataType.FLOAT))
    for value in narrowed if narrows_integers else ():
        _pass_through(graph, value, _casts(ir.DataType.INT32, ir.DataType.INT64))
    return bool(rounded or narrowed)


_Step = tuple[str, Sequence[ir.Value], Mapping[str, ir.DataType]]


def _casts(*types: ir.DataType) -> list[_Step]:
    return [("Cast", (), {"to": each}) for each in types]


def _type_of(value: ir.Value) -> ir.DataType | None:
    cast = made_by(value, "Cast")
    return ir.DataType(attribute(cast, "to")) if cast else value.dtype


def _pass_through(graph: ir.Graph, value: ir.Value, steps: Sequence[_Step]) -> None:
    """Let all that read the tensor, the graph's caller too, read it after these operators."""
    readers = list(value.uses())
    name = name_of(value)
    nodes = []
    last = value
    for number, (op_type, others, attributes) in enumerate(steps):
        nodes.append(
            ir.node(op_type, [last, *others], dict(attributes), outputs=[ir.Value(name=f"{name}/as_on_chip{number}")])
        )
        last = nodes[-1].outputs[0]
    if maker := value.producer():
        graph.insert_after(maker, nodes)
    else:
        graph.insert_before(graph[0], nodes)
    for reader, index in readers:
        reader.replace_input_with(index, last)
    if maker and value.is_graph_output():
        last.name, value.name = name, last.name
        last.type = value.type
        last.shape = value.shape
        graph.outputs[graph.outputs.index(value)] = last


def _give_in_fp16(graph: ir.Graph, index: int) -> None:
    wide = graph.outputs[index]
    name = name_of(wide)
    wide.name = f"{name}/in_float"
    graph.outputs[index] = narrow = ir.Value(name=name, type=ir.TensorType(_HALF), shape=wide.shape)
    graph.append(ir.node("Cast", [wide], {"to": _HALF}, outputs=[narrow]))


def open_as_on_the_htp(path: Path) -> OnnxSession:
    model = ir.load(path)
    content = ir.to_proto(model).SerializeToString() if as_on_the_htp(model) else None
    return OnnxSession(path, session_options(REFERENCE_SETTINGS), content)
