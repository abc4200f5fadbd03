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
from inlay.graph.values import dims, is_static, name_of, operand, reads
from inlay.rewrite.shapes import Shapes

_MOST_ELEMENTS = 4096
_TRUTHS = {"true": 1, "false": 0}


def parse_values(texts: Sequence[str], known: Collection[str]) -> dict[str, list[float]]:
    """The numbers of each INPUT=VALUE. `known` are the names of the inputs."""
    values = {}
    for text in texts:
        name, _, numbers = (part.strip() for part in text.rpartition("="))
        try:
            values[name] = list(map(_number, numbers.strip("[]()").replace(",", " ").split()))
        except ValueError:
            values[name] = []
        if not name or not values[name]:
            raise InputError(f'"{text}" does not set an input.', "write it as NAME=16000, or NAME=0.5,1,0")
        if name not in known:
            listed = ", ".join(f'"{each}"' for each in list(known)[:12])
            raise InputError(f'--set names "{name}", which is no input.', f"use one of {listed}")
    return values


def fixed_arrays(graph: ir.Graph, values: Mapping[str, Sequence[float]], shapes: Shapes) -> dict[str, Array]:
    """Those of the values that are for this graph, each in its input's type and shape."""
    arrays = {
        name_of(each): _as_array(each, values[name_of(each)], shapes) for each in graph.inputs if each.name in values
    }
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
    found: list[str] = []
    for node in graph:
        if node.op_type == "If":
            sizes = {each for step in graph if step.op_type in ("Shape", "Size") for each in step.outputs}
            read = {operand(node), *(each for step in ancestors([operand(node)], sizes) for each in reads(step))}
            deciding = [value for value in graph.inputs if value in read]
            if all(is_static(value) and math.prod(dims(value)) == 1 for value in deciding):
                found += map(name_of, deciding)
    return list(dict.fromkeys(found))


def _number(text: str) -> float:
    number = (
        _TRUTHS[text.lower()]
        if text.lower() in _TRUTHS
        else int(text)
        if text.lstrip("+-").isdecimal()
        else float(text)
    )
    if not abs(number) < 1e38:
        raise ValueError(text)
    return number


def _as_array(value: ir.Value, numbers: Sequence[float], shapes: Shapes) -> Array:
    declared = [(len(numbers),)] if value.shape is None else [_choices(size, shapes) for size in value.shape]
    shape = list(shapes.get(name_of(value)) or (each[0] if each else None for each in declared))
    if None in shape:  # The last open size takes the numbers, and any other is 1.
        last = max(axis for axis, size in enumerate(shape) if size is None)
        shape[last] = max(len(numbers) // math.prod(size or 1 for size in shape), 1)
    sizes = [size or 1 for size in shape]
    dtype: np.dtype[Any] = value.dtype.numpy() if value.dtype else np.dtype(object)
    what = f'input "{value.name}" is {dtype}{spelled(sizes)}'
    if len(numbers) not in (1, math.prod(sizes)) or math.prod(sizes) > _MOST_ELEMENTS or dtype.kind not in "biuf":
        raise InputError(
            f"{what}, and --set gives it {len(numbers)} numbers.",
            f"give one number or all of them, to an input of up to {_MOST_ELEMENTS:,} numbers",
        )
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if (misfit := next((each for each in numbers if each % 1 or not low <= each <= high), None)) is not None:
            raise InputError(f"{what}, which cannot hold {misfit}.", "give --set a value of that type")
    return np.resize(np.array(numbers, np.float32 if dtype.kind == "f" else dtype), sizes)


def _choices(size: int | ir.SymbolicDim, shapes: Shapes) -> tuple[int, ...]:
    """What a declared size stands for: one number, or none if it is open."""
    if isinstance(size, int):
        return (size,) if size > 0 else ()
    return shapes.get(size.value or "", ())
