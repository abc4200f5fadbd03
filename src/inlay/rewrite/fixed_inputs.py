"""Make constants of inputs, so that what depends on them alone is folded, and a branch not taken is dropped."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.extract import ancestors
from inlay.graph.tensors import spelled
from inlay.graph.values import dims, is_static, name_of, node_outputs, operand, reads
from inlay.rewrite.shapes import Shapes

_MOST_ELEMENTS = 4096
_TRUTHS = {"true": 1, "false": 0}


def parse_values(texts: Sequence[str], known: Collection[str]) -> dict[str, list[float]]:
    """The numbers of each INPUT=VALUE. `known` are the names of the inputs."""
    values = {}
    for text in texts:
        name, _, written = text.rpartition("=")
        name = name.strip()
        words = written.strip().strip("[]()").replace(",", " ").split()
        try:
            numbers = [_parse_number(word) for word in words]
        except ValueError:
            numbers = []
        if not name or not numbers:
            raise InputError(f'"{text}" does not set an input.', "write it as NAME=16000, or NAME=0.5,1,0")
        if name not in known:
            listed = ", ".join(f'"{known_name}"' for known_name in list(known)[:12])
            raise InputError(f'--set names "{name}", which is no input.', f"use one of {listed}")
        values[name] = numbers
    return values


def fixed_arrays(graph: ir.Graph, values: Mapping[str, Sequence[float]], shapes: Shapes) -> dict[str, Array]:
    """Those of the values that are for this graph, each in its input's type and shape."""
    arrays = {}
    for value in graph.inputs:
        name = name_of(value)
        if name in values:
            arrays[name] = _as_array(value, values[name], shapes)
    if arrays and len(arrays) == len(graph.inputs):
        raise InputError(f"--set fixes every input of {graph.name}, which leaves nothing to run.", "leave one free")
    return arrays


def fix_inputs(graph: ir.Graph, arrays: Mapping[str, Array]) -> None:
    fixed = [value for value in graph.inputs if value.name in arrays]
    graph.inputs[:] = [value for value in graph.inputs if value.name not in arrays]
    for value in fixed:
        value.const_value = ir.tensor(arrays[name_of(value)])
        value.shape = ir.Shape(arrays[name_of(value)].shape)
        graph.register_initializer(value)


def switches(graph: ir.Graph) -> list[str]:
    """The inputs that choose a branch of an If by themselves: single numbers, such as a sampling rate."""
    # What a condition learns from a tensor's shape does not depend on that tensor's values.
    shape_nodes = [node for node in graph if node.op_type in ("Shape", "Size")]
    shape_tensors = set(node_outputs(shape_nodes))

    names: list[str] = []
    for node in graph:
        if node.op_type != "If":
            continue
        condition = operand(node)
        sources = {condition}
        for ancestor in ancestors([condition], shape_tensors):
            sources.update(reads(ancestor))
        deciding = [value for value in graph.inputs if value in sources]
        if all(is_static(value) and math.prod(dims(value)) == 1 for value in deciding):
            names.extend(map(name_of, deciding))
    return list(dict.fromkeys(names))


def _parse_number(text: str) -> float:
    number: float
    if text.lower() in _TRUTHS:
        number = _TRUTHS[text.lower()]
    elif text.lstrip("+-").isdecimal():
        number = int(text)
    else:
        number = float(text)
    # Written this way round, the test refuses a NaN too.
    if not abs(number) < 1e38:
        raise ValueError(text)
    return number


def _as_array(value: ir.Value, numbers: Sequence[float], shapes: Shapes) -> Array:
    shape = _shape_for(value, len(numbers), shapes)
    size = math.prod(shape)
    dtype: np.dtype[Any] = np.dtype(object)
    if value.dtype:
        dtype = value.dtype.numpy()

    description = f'input "{value.name}" is {dtype}{spelled(shape)}'
    if len(numbers) not in (1, size) or size > _MOST_ELEMENTS or dtype.kind not in "biuf":
        raise InputError(
            f"{description}, and --set gives it {len(numbers)} numbers.",
            f"give one number or all of them, to an input of up to {_MOST_ELEMENTS:,} numbers",
        )
    if dtype.kind == "f":
        return np.resize(np.array(numbers, np.float32), shape)
    for number in numbers:
        if not _fits(number, dtype):
            raise InputError(f"{description}, which cannot hold {number}.", "give --set a value of that type")
    return np.resize(np.array(numbers, dtype), shape)


def _fits(number: float, dtype: np.dtype[Any]) -> bool:
    """Whether a boolean or an integer type can hold the number."""
    if dtype.kind == "b":
        return number in (0, 1)
    limits = np.iinfo(dtype)
    return number % 1 == 0 and limits.min <= number <= limits.max


def _shape_for(value: ir.Value, count: int, shapes: Shapes) -> list[int]:
    """The shape of an input that is set to `count` numbers. Its last open size takes them, and any other is 1."""
    given = shapes.get(name_of(value))
    if given:
        return list(given)
    if value.shape is None:
        return [count]

    shape = []
    last_open_axis = None
    for axis, declared in enumerate(value.shape):
        size = _settled_size(declared, shapes)
        if size is None:
            last_open_axis = axis
            size = 1
        shape.append(size)
    if last_open_axis is not None:
        shape[last_open_axis] = max(count // math.prod(shape), 1)
    return shape


def _settled_size(size: int | ir.SymbolicDim, shapes: Shapes) -> int | None:
    """The number that a declared size stands for, or None if it is open."""
    if isinstance(size, int):
        if size > 0:
            return size
    elif size.value and shapes.get(size.value):
        return shapes[size.value][0]
    return None
