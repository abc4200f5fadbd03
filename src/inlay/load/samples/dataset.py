"""Samples of a model's inputs, read one at a time from arrays or from images."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import PathLike
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec, refuse_another_value
from inlay.load.media.images import Images, is_image
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.arrays import MisfitError, StoredArray
from inlay.load.samples.sample_files import Found, files_under, find_in_file, find_in_folder, is_array_file, listed

Sample = dict[str, Array]
_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """At most so many of the items, evenly spaced."""
    count = min(most, len(items))
    return [items[number * len(items) // count] for number in range(count)]


@dataclass(frozen=True)
class Samples:
    """Samples of a model's inputs. They are read again at each pass, so memory holds one at a time."""

    name: str
    count: int
    read: Callable[[], Iterator[Sample]]
    preprocessing: str | None = None
    notes: Sequence[str] = ()  # on what was left out, or had to be guessed
    is_stacked: bool = False  # along an extra first axis, with no need to regroup them
    is_renamed: bool = False  # The arrays have other names than the inputs.
    is_made_up: bool = False

    def __iter__(self) -> Iterator[Sample]:
        return self.read()


def open_samples(
    place: PathLike,
    inputs: Sequence[TensorSpec],
    images: Preprocessing,
    fixed: Mapping[str, Sequence[float]] | None = None,
) -> Samples:
    """The samples may also have the `fixed` inputs, which the build has made constants, at those very values."""
    path = Path(place).expanduser()
    fixed = fixed or {}
    with explain_os_errors(path):
        if not path.is_dir():
            if is_image(path):
                return _of_images(path, [path], [], inputs, images)
            return _of_arrays(path, find_in_file(path, inputs, fixed), inputs, fixed)
        files = files_under(path)
        try:
            if (found := find_in_folder(path, files, inputs, fixed)).arrays:
                return _of_arrays(path, found, inputs, fixed)
        except MisfitError:  # The arrays may be the labels of images.
            if not any(map(is_image, files)):
                raise
        pictures = dict.fromkeys(filter(is_image, files))
        if not pictures:
            raise InputError(f"{path} holds no arrays and no images.", "name a folder that does, or an .npz")
        others = [file.relative_to(path).as_posix() for file in files if file not in pictures]
        return _of_images(path, list(pictures), others, inputs, images)


def holds_arrays(path: Path) -> bool:
    """Whether these samples are arrays, and not photos or lines of text."""
    with explain_os_errors(path):
        files = files_under(path) if path.is_dir() else [path]
        return any(map(is_array_file, files)) and not any(map(is_image, files))


def made_up_sample(inputs: Sequence[TensorSpec], typical: Sample | None = None) -> Samples:
    """A random sample, never for calibration. Integers may be indices or masks, so they are all 1."""
    random = np.random.default_rng(0)
    shapes = {spec: [size or 0 for size in spec.shape or ()] for spec in inputs}
    sample = {
        spec.name: np.asarray(random.random(shape) if spec.dtype == "float32" else np.ones(shape), spec.dtype)
        for spec, shape in shapes.items()
    }
    return Samples("a made-up sample, as no data was given", 1, lambda: iter([typical or sample]), is_made_up=True)


def _of_images(
    path: Path, files: Sequence[Path], others: Sequence[str], inputs: Sequence[TensorSpec], how: Preprocessing
) -> Samples:
    if len(inputs) != 1 or not how.fits(inputs[0]):
        raise MisfitError(
            f"{path} gives images, and the model takes {', '.join(map(str, inputs))}.",
            "save preprocessed samples in an .npz, one array for each input",
        )
    images = Images(files, inputs[0], how)
    return Samples(
        path.name, images.count, images.read, how.describe(inputs[0]), [*images.notes, *left_out_note(path, others)]
    )


def _of_arrays(path: Path, found: Found, inputs: Sequence[TensorSpec], fixed: Mapping[str, Sequence[float]]) -> Samples:
    columns = [(spec, found.arrays[spec.name]) for spec in inputs]
    counts = {spec.name: sum(array.count(spec) for array in arrays) for spec, arrays in columns}
    if len(set(counts.values())) != 1 or not min(counts.values()):
        numbers = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
        raise MisfitError(f"{path} holds these numbers of samples: {numbers}.", "give each input as many, one or more")
    for name, value in fixed.items():
        _hold_to_fixed(name, value, found.arrays.get(name, ()))

    def read() -> Iterator[Sample]:
        streams = [_chained(spec, arrays) for spec, arrays in columns]
        return (dict(zip(counts, arrays, strict=True)) for arrays in zip(*streams, strict=True))

    return Samples(
        path.name,
        min(counts.values()),
        read,
        notes=[*dict.fromkeys(found.notes[:3]), *left_out_note(path, found.left_out)],
        is_stacked=all(arrays[0].layout(spec)[0][1:] == spec.shape for spec, arrays in columns),
        is_renamed=found.is_renamed,
    )


def _hold_to_fixed(name: str, value: Sequence[float], arrays: Sequence[StoredArray]) -> None:
    spec = TensorSpec(name, "float32" if isinstance(value[0], float) else "int64", (len(value),))
    for array in arrays:
        for row in array.rows(spec, max(math.prod(array.layout(spec)[0]) // len(value), 1)):
            refuse_another_value(name, value, row, str(array.path))


def _chained(spec: TensorSpec, arrays: Sequence[StoredArray]) -> Iterator[Array]:
    for array in arrays:
        yield from array.samples(spec)


def left_out_note(path: Path, names: Sequence[str]) -> list[str]:
    return [f"Left out of {path.name}, as no samples of the model's inputs: {listed(names)}."] if names else []
