"""Give the inputs that a model leaves open the shapes that the samples have."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from inlay.errors import explain_os_errors
from inlay.graph.tensors import TensorSpec
from inlay.graph.values import name_of
from inlay.load.recipe import Recipe
from inlay.load.samples.arrays import StoredArray, stored_arrays
from inlay.load.samples.dataset import holds_arrays
from inlay.load.samples.matching import input_named_by
from inlay.load.samples.sample_files import files_under
from inlay.rewrite.shapes import DeclaredShape, Shapes, declared_shape, fits_shape, parse_shapes

# Raw bytes have no shape.
_WITH_SHAPES = (".npy", ".npz", ".pb")


def with_shapes_of_samples(models: Sequence[ir.Model], recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe with a shape for each open input on which all samples agree, and a warning that says so."""
    given = parse_shapes(recipe.shape)[0]
    fixed = {text.rpartition("=")[0].strip() for text in recipe.set}
    shapes: dict[str, tuple[int, ...]] = {}
    for model in models:
        shapes |= _missing_shapes(model.graph, given, fixed, recipe.calibration)
    if not shapes:
        return recipe, []
    texts = [f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    warning = (
        f"The samples gave the shapes {' and '.join(texts)}, and the bundle takes no others. --shape gives others."
    )
    return recipe.model_copy(update={"shape": (*recipe.shape, *texts)}), [warning]


def _missing_shapes(graph: ir.Graph, given: Shapes, fixed: Collection[str], sources: Sequence[str]) -> Shapes:
    declared = {name_of(value): declared_shape(value) or () for value in graph.inputs}
    dimensions: dict[int | str | None, int] = {name: shape[0] for name, shape in given.items() if len(shape) == 1}

    def settle(name: str, shape: Sequence[int]) -> None:
        for declared_size, size in zip(declared[name], shape, strict=False):
            if isinstance(declared_size, str):
                dimensions[declared_size] = size

    for name in declared.keys() & given.keys():
        settle(name, given[name])
    arrays = None
    shapes = {}
    # An input of many axes goes first, as it shows which dimension is the batch, and a vector does not.
    for name in sorted(declared, key=lambda name: -len(declared[name])):
        sizes = [dimensions.get(size, size) for size in declared[name]]
        if name in given or name in fixed or all(isinstance(size, int) for size in sizes):
            continue
        if arrays is None:
            arrays = _arrays_by_input(sources, list(declared))
        shape = _common_shape(arrays.get(name, []), sizes)
        if shape:
            shapes[name] = shape
            settle(name, shape)
    return shapes


def _arrays_by_input(sources: Sequence[str], inputs: Sequence[str]) -> dict[str, list[StoredArray]]:
    by_input: dict[str, list[StoredArray]] = {}
    for source in sources:
        arrays = _arrays_in(Path(source).expanduser())
        named = [(input_named_by(array, inputs), array) for array in arrays]
        if len(inputs) == 1 and not any(name for name, _ in named):
            named = [(inputs[0], array) for array in arrays]
        for name, array in named:
            if name is not None:
                by_input.setdefault(name, []).append(array)
    return by_input


def _arrays_in(path: Path) -> list[StoredArray]:
    if not holds_arrays(path):
        return []
    arrays = []
    with explain_os_errors(path):
        for file in files_under(path) if path.is_dir() else [path]:
            if file.suffix.lower() not in _WITH_SHAPES:
                continue
            for array in stored_arrays(file):
                if path.is_dir() and file.suffix.lower() == ".npy":
                    # The folder that it lies in may be what names its input.
                    array = replace(array, name=file.relative_to(path).with_suffix("").as_posix())
                arrays.append(array)
    return arrays


def _common_shape(arrays: Sequence[StoredArray], declared: DeclaredShape) -> tuple[int, ...] | None:
    shapes = set()
    for array in arrays:
        stored, _ = array.layout(TensorSpec(array.name, "float32", None))
        shapes.add(_shape_of_one_sample(stored, declared, is_alone=len(arrays) == 1))
    if len(shapes) != 1:
        return None
    (shape,) = shapes
    if not fits_shape(declared, shape) or 0 in shape:
        return None
    return shape


def _shape_of_one_sample(stored: tuple[int, ...], declared: DeclaredShape, *, is_alone: bool) -> tuple[int, ...]:
    """Samples lie along an extra first axis, or along the input's own batch axis, or each has a file to itself."""
    if len(stored) == len(declared) + 1:
        return stored[1:]
    if len(stored) == len(declared) - 1:
        return (1, *stored)
    has_a_batch = len(declared) > 1 and (declared[0] == 1 or not isinstance(declared[0], int))
    if has_a_batch and is_alone:
        return (1, *stored[1:])
    return stored
