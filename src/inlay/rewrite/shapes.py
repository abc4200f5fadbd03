"""Fix the sizes of a graph's inputs."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.tensors import MAX_ELEMENTS, spelled
from inlay.graph.values import is_static, name_of

Shapes = Mapping[str, tuple[int, ...]]  # by the name of an input, or of a dynamic dimension


def parse_shapes(texts: Sequence[str]) -> list[Shapes]:
    """The sets of shapes. A name that is given several times makes several; one given once holds for all."""
    given: dict[str, list[tuple[int, ...]]] = {}
    for text in texts:
        name, _, sizes = text.rpartition("=")
        parts = sizes.strip(" []()").replace("x", ",").replace(",", " ").split()
        if not name.strip() or not all(part.isdecimal() and len(part) < 11 and int(part) for part in parts):
            raise InputError(f'"{text}" is not a shape.', "write it as NAME=1,3,224,224, with sizes of 1 or more")
        given.setdefault(name.strip(), []).append(tuple(map(int, parts)))
    count = max(map(len, given.values()), default=1)
    for name, shapes in given.items():
        if len(shapes) not in (1, count):
            raise InputError(
                f'--shape is given {len(shapes)} times for "{name}", and {count} times for another name.',
                "give each name once, or once for every set of shapes",
            )
    return [{name: shapes[index % len(shapes)] for name, shapes in given.items()} for index in range(count)]


def shape_names(graph: ir.Graph) -> list[str]:
    """What a shape can be given for."""
    dimensions = (size for value in graph.inputs for size in _declared(value) or () if isinstance(size, str))
    return list(dict.fromkeys((*map(name_of, graph.inputs), *dimensions)))


def refuse_unknown_names(shapes: Shapes, known: Collection[str]) -> None:
    for name in shapes:
        if name not in known:
            listed = ", ".join(f'"{each}"' for each in list(known)[:12])
            raise InputError(f'--shape names "{name}", which is no input or dimension.', f"use one of {listed}")


def fix_shapes(graph: ir.Graph, shapes: Shapes) -> None:
    """Fix the inputs' shapes. A named dimension that one input settles is settled for the others too."""
    sizes = {name: shape[0] for name, shape in shapes.items() if len(shape) == 1}
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
            raise InputError(f'input "{value.name}" of {graph.name} is not a tensor of numbers.', "export it with one")
        if (given := shapes.get(name_of(value))) is not None:
            declared = _declared(value)
            pairs = list(zip(declared or (), given, strict=False))
            if declared is not None and (
                len(declared) != len(given) or any(type(a) is int and a != b for a, b in pairs)
            ):
                raise InputError(
                    f'input "{value.name}" of {graph.name} has shape {spelled(declared)}, '
                    f"which {spelled(given)} does not fit.",
                    "keep the sizes that the model fixes, or export it with dynamic axes",
                )
            sizes = {a: b for a, b in pairs if isinstance(a, str)} | sizes
            value.shape = ir.Shape(given)
    for value in graph.inputs:
        if value.name not in shapes and 0 in (value.shape or ()):
            raise InputError(
                f'input "{value.name}" of {graph.name} has a size of 0, and the NPU takes no empty tensor.',
                f"if the exporter meant any size, add --shape {value.name}={_example(_declared(value))}",
            )
        if (declared := _declared(value)) is not None:
            value.shape = ir.Shape([sizes.get(size, size) if isinstance(size, str) else size for size in declared])
    _refuse_open_shapes(graph)


def _refuse_open_shapes(graph: ir.Graph) -> None:
    if unsettled := [value for value in graph.inputs if not is_static(value)]:
        options = (f"--shape {value.name}={_example(_declared(value))}" for value in unsettled[:4])
        raise InputError(
            f'input "{unsettled[0].name}" of {graph.name} has shape {spelled(_declared(unsettled[0]))}, '
            "and the NPU needs fixed sizes.",
            f"add {' '.join(options)}, with the sizes that you will use",
        )
    for value in graph.inputs:
        if value.shape is not None and (count := math.prod(value.shape.numpy())) > MAX_ELEMENTS:
            raise InputError(
                f'input "{value.name}" has {count:,} elements, and the limit is {MAX_ELEMENTS:,}.',
                "give a smaller --shape",
            )


def _declared(value: ir.Value) -> list[int | str | None] | None:
    if value.shape is None:
        return None
    # Some converters write -1 or 0 for a dynamic size.
    return [(size if size > 0 else None) if isinstance(size, int) else size.value for size in value.shape]


def _example(declared: Sequence[int | str | None] | None) -> str:
    sizes = (size if isinstance(size, int) else "N" if axis else 1 for axis, size in enumerate(declared or (1, None)))
    return ",".join(map(str, sizes))
