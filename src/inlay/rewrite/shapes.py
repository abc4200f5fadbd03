"""Fix the sizes of a graph's inputs."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.tensors import MAX_ELEMENTS, spelled
from inlay.graph.values import dims, is_static, name_of

# A key is the name of an input, or of a dynamic dimension.
Shapes = Mapping[str, tuple[int, ...]]
# A size is a number, the name of a dynamic dimension, or None for a dynamic one that has no name.
DeclaredShape = Sequence[int | str | None]

_MOST_DIGITS = 10


def parse_shapes(texts: Sequence[str]) -> list[Shapes]:
    """The sets of shapes. A name that is given several times makes several; one given once holds for all."""
    given: dict[str, list[tuple[int, ...]]] = {}
    for text in texts:
        name, shape = _parse_shape(text)
        given.setdefault(name, []).append(shape)

    count = max((len(shapes) for shapes in given.values()), default=1)
    shape_sets: list[dict[str, tuple[int, ...]]] = [{} for _ in range(count)]
    for name, shapes in given.items():
        if len(shapes) == 1:
            shapes = shapes * count
        if len(shapes) != count:
            raise InputError(
                f'--shape is given {len(shapes)} times for "{name}", and {count} times for another name.',
                "give each name once, or once for every set of shapes",
            )
        for shape_set, shape in zip(shape_sets, shapes, strict=True):
            shape_set[name] = shape
    return list(shape_sets)


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    name = name.strip()
    words = sizes.strip(" []()").replace("x", " ").replace(",", " ").split()
    if not name or not all(map(_is_size, words)):
        raise InputError(f'"{text}" is not a shape.', "write it as NAME=1,3,224,224, with sizes of 1 or more")
    return name, tuple(map(int, words))


def _is_size(word: str) -> bool:
    return word.isdecimal() and len(word) <= _MOST_DIGITS and int(word) > 0


def shape_names(graph: ir.Graph) -> list[str]:
    """The names for which a shape can be given: the inputs', and those of their dynamic dimensions."""
    names = [name_of(value) for value in graph.inputs]
    for value in graph.inputs:
        for size in declared_shape(value) or ():
            if isinstance(size, str):
                names.append(size)
    return list(dict.fromkeys(names))


def refuse_unknown_names(shapes: Shapes, known: Collection[str]) -> None:
    for name in shapes:
        if name not in known:
            listed = ", ".join(f'"{known_name}"' for known_name in list(known)[:12])
            raise InputError(f'--shape names "{name}", which is no input or dimension.', f"use one of {listed}")


def fits_shape(declared: DeclaredShape, given: Sequence[int]) -> bool:
    """Whether the given shape has the declared rank, and each size that is declared as a number."""
    if len(declared) != len(given):
        return False
    for declared_size, given_size in zip(declared, given, strict=True):
        if isinstance(declared_size, int) and declared_size != given_size:
            return False
    return True


def fix_shapes(graph: ir.Graph, shapes: Shapes) -> None:
    """Fix the inputs' shapes. A named dimension that one input settles is settled for the others too."""
    dimensions = {name: shape[0] for name, shape in shapes.items() if len(shape) == 1}
    for value in graph.inputs:
        if not isinstance(value.type, ir.TensorType) or value.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
            raise InputError(f'input "{value.name}" of {graph.name} is not a tensor of numbers.', "export it with one")
        if name_of(value) in shapes:
            settled = _give_shape(graph, value, shapes[name_of(value)])
            dimensions = settled | dimensions

    for value in graph.inputs:
        if value.shape is None:
            continue
        if value.name not in shapes and 0 in value.shape:
            raise InputError(
                f'input "{value.name}" of {graph.name} has a size of 0, and the NPU takes no empty tensor.',
                f"if the exporter meant any size, add {_example_option(value)}",
            )
        sizes = []
        for size in declared_shape(value) or ():
            if isinstance(size, str) and size in dimensions:
                size = dimensions[size]
            sizes.append(size)
        value.shape = ir.Shape(sizes)

    _refuse_open_shapes(graph)
    _refuse_huge_inputs(graph)


def _give_shape(graph: ir.Graph, value: ir.Value, given: tuple[int, ...]) -> dict[str, int]:
    """Give an input its shape, and return the sizes that this settles for its named dimensions."""
    settled = {}
    declared = declared_shape(value)
    if declared is not None:
        if not fits_shape(declared, given):
            raise InputError(
                f'input "{value.name}" of {graph.name} has shape {spelled(declared)}, '
                f"which {spelled(given)} does not fit.",
                "keep the sizes that the model fixes, or export it with dynamic axes",
            )
        for declared_size, given_size in zip(declared, given, strict=True):
            if isinstance(declared_size, str):
                settled[declared_size] = given_size
    value.shape = ir.Shape(given)
    return settled


def _refuse_open_shapes(graph: ir.Graph) -> None:
    unsettled = [value for value in graph.inputs if not is_static(value)]
    if not unsettled:
        return
    first = unsettled[0]
    options = " ".join(_example_option(value) for value in unsettled[:4])
    raise InputError(
        f'input "{first.name}" of {graph.name} has shape {spelled(declared_shape(first))}, '
        "and the NPU needs fixed sizes.",
        f"add {options}, with the sizes that you will use",
    )


def _refuse_huge_inputs(graph: ir.Graph) -> None:
    for value in graph.inputs:
        count = math.prod(dims(value))
        if count > MAX_ELEMENTS:
            raise InputError(
                f'input "{value.name}" has {count:,} elements, and the limit is {MAX_ELEMENTS:,}.',
                "give a smaller --shape",
            )


def declared_shape(value: ir.Value) -> DeclaredShape | None:
    if value.shape is None:
        return None
    sizes: list[int | str | None] = []
    for size in value.shape:
        if not isinstance(size, int):
            sizes.append(size.value)
        elif size > 0:
            sizes.append(size)
        else:
            # Some converters write -1 or 0 for a dynamic size.
            sizes.append(None)
    return sizes


def _example_option(value: ir.Value) -> str:
    """A --shape for the input, with 1 for an open batch size and N for any other open size."""
    declared = declared_shape(value) or [1, None]
    sizes = []
    for axis, size in enumerate(declared):
        if isinstance(size, int):
            sizes.append(str(size))
        elif axis == 0:
            sizes.append("1")
        else:
            sizes.append("N")
    return f"--shape {value.name}={','.join(sizes)}"
