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
from inlay.load.media.images import Images
from inlay.load.media.photo_files import is_image
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.array_files import find_in_file, find_in_folder
from inlay.load.samples.arrays import MisfitError, StoredArray, shape_of
from inlay.load.samples.matching import MatchedArrays, input_named_by
from inlay.load.samples.sample_files import files_under, is_array_file, listed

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
    # These tell the user what was left out, or had to be guessed.
    notes: Sequence[str] = ()
    # The samples lay along an extra first axis, so there was no need to regroup them.
    is_stacked: bool = False
    # The arrays have other names than the inputs.
    is_renamed: bool = False
    is_made_up: bool = False
    # The arrays are named after the inputs' tensors, and not as a signature names those.
    has_tensor_names: bool = False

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
            matched = find_in_folder(path, files, inputs, fixed)
            if matched.arrays:
                return _of_arrays(path, matched, inputs, fixed)
        except MisfitError:  # The arrays may be the labels of images.
            if not any(is_image(file) for file in files):
                raise
        photos, others = photos_and_others(path, files)
        if not photos:
            raise InputError(f"{path} holds no arrays and no images.", "name a folder that does, or an .npz")
        return _of_images(path, photos, others, inputs, images)


def photos_and_others(folder: Path, files: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The photos among a folder's files, and the names of the rest."""
    photos = []
    others = []
    for file in files:
        if is_image(file):
            photos.append(file)
        else:
            others.append(file.relative_to(folder).as_posix())
    return photos, others


def holds_arrays(path: Path) -> bool:
    """Whether these samples are arrays, and not photos or lines of text."""
    with explain_os_errors(path):
        files = files_under(path) if path.is_dir() else [path]
        if not any(is_array_file(file) for file in files):
            return False
        return not any(is_image(file) for file in files)


def made_up_sample(inputs: Sequence[TensorSpec], typical: Sample | None = None) -> Samples:
    """A random sample, never for calibration. Integers may be indices or masks, so they are all 1."""
    random = np.random.default_rng(0)
    sample = {}
    for spec in inputs:
        if spec.dtype == "float32":
            sample[spec.name] = np.asarray(random.random(shape_of(spec)), spec.dtype)
        elif spec.frame:
            sample[spec.name] = random.integers(0, 256, shape_of(spec), np.uint8)
        else:
            sample[spec.name] = np.ones(shape_of(spec), spec.dtype)
    return Samples("a made-up sample, as no data was given", 1, lambda: iter([typical or sample]), is_made_up=True)


def _of_images(
    path: Path, files: Sequence[Path], others: Sequence[str], inputs: Sequence[TensorSpec], preprocessing: Preprocessing
) -> Samples:
    if len(inputs) != 1 or not preprocessing.fits(inputs[0]):
        raise MisfitError(
            f"{path} gives images, and the model takes {', '.join(map(str, inputs))}.",
            "save preprocessed samples in an .npz, one array for each input",
        )
    images = Images(files, inputs[0], preprocessing)
    notes = [*images.notes, *left_out_note(path, others)]
    return Samples(path.name, images.count, images.read, preprocessing.describe(inputs[0]), notes)


def _of_arrays(
    path: Path, matched: MatchedArrays, inputs: Sequence[TensorSpec], fixed: Mapping[str, Sequence[float]]
) -> Samples:
    count = _sample_count(path, matched, inputs)
    for name, value in fixed.items():
        _hold_to_fixed(name, value, matched.arrays.get(name, ()))
    is_stacked = True
    for spec in inputs:
        shape, _ = matched.arrays[spec.name][0].layout(spec)
        if shape[1:] != spec.shape:
            is_stacked = False

    def read() -> Iterator[Sample]:
        names = [spec.name for spec in inputs]
        streams = [_chained(spec, matched.arrays[spec.name]) for spec in inputs]
        for arrays in zip(*streams, strict=True):
            yield dict(zip(names, arrays, strict=True))

    notes = list(dict.fromkeys(matched.notes[:3]))
    notes += left_out_note(path, matched.left_out)
    has_tensor_names = any(input_named_by(matched.arrays[spec.name][0], [spec.name]) for spec in inputs)
    return Samples(
        path.name,
        count,
        read,
        notes=notes,
        is_stacked=is_stacked,
        is_renamed=matched.is_renamed,
        has_tensor_names=has_tensor_names,
    )


def _sample_count(path: Path, matched: MatchedArrays, inputs: Sequence[TensorSpec]) -> int:
    counts = {}
    for spec in inputs:
        counts[spec.name] = sum(array.count(spec) for array in matched.arrays[spec.name])
    different_counts = set(counts.values())
    if len(different_counts) != 1 or 0 in different_counts:
        numbers = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
        raise MisfitError(f"{path} holds these numbers of samples: {numbers}.", "give each input as many, one or more")
    return different_counts.pop()


def _hold_to_fixed(name: str, value: Sequence[float], arrays: Sequence[StoredArray]) -> None:
    dtype = "float32" if isinstance(value[0], float) else "int64"
    spec = TensorSpec(name, dtype, (len(value),))
    for array in arrays:
        shape, _ = array.layout(spec)
        count = max(math.prod(shape) // len(value), 1)
        for row in array.rows(spec, count):
            refuse_another_value(name, value, row, str(array.path))


def _chained(spec: TensorSpec, arrays: Sequence[StoredArray]) -> Iterator[Array]:
    for array in arrays:
        yield from array.samples(spec)


def left_out_note(path: Path, names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"Left out of {path.name}, as no samples of the model's inputs: {listed(names)}."]
