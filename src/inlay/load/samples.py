"""Read samples of a model's inputs, one at a time: from an .npz, from .npy files, or from images."""

from __future__ import annotations

import contextlib
import math
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from inlay.errors import InputError, explain_os_errors
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec, spelled
from inlay.load.images import IMAGE_SUFFIXES, Preprocessing, read_images

Sample = dict[str, Array]
_UNNAMED = "arr_0"
_SAVE_AGAIN = "save the samples again, as with numpy.savez(path, name=array)"
_DAMAGE = (ValueError, TypeError, EOFError, RuntimeError, SyntaxError, OverflowError, OSError)


class MisfitError(InputError):
    """The samples are sound, but are not for these inputs."""


@dataclass(frozen=True)
class Samples:
    """Samples of a model's inputs. They are read again at each pass, so memory holds one at a time."""

    name: str
    count: int
    read: Callable[[], Iterator[Sample]]
    preprocessing: str | None = None
    is_stacked: bool = False  # along an extra first axis, with no need to regroup them

    def __iter__(self) -> Iterator[Sample]:
        return self.read()


def open_samples(place: str | os.PathLike[str], inputs: Sequence[TensorSpec], images: Preprocessing) -> Samples:
    path = Path(place).expanduser()
    with explain_os_errors(path):
        if path.is_dir() and (pictures := _files(path, IMAGE_SUFFIXES)) and not _files(path, (".npy",)):
            if len(inputs) != 1 or not images.fits(inputs[0]):
                raise MisfitError(
                    f"{path} holds images, and the model takes {', '.join(map(str, inputs))}.",
                    "save preprocessed samples in an .npz, one array for each input",
                )
            count, read = read_images(pictures, inputs[0], images)
            return Samples(path.name, count, read, images.describe(inputs[0]))
        found = _in_folder(path, inputs) if path.is_dir() else _in_file(path)
    columns = [(spec, _arrays_for(spec, found, len(inputs), path)) for spec in inputs]
    counts = {spec.name: sum(array.count(spec) for array in arrays) for spec, arrays in columns}
    if len(set(counts.values())) != 1 or not min(counts.values()):
        listed = ", ".join(f'{count} of "{name}"' for name, count in counts.items())
        raise MisfitError(f"{path} holds these numbers of samples: {listed}.", "give each input as many, one or more")

    is_stacked = all(arrays[0].shape()[1:] == spec.shape for spec, arrays in columns)

    def read_arrays() -> Iterator[Sample]:
        streams = [_chained(spec, arrays) for spec, arrays in columns]
        return (dict(zip(counts, arrays, strict=True)) for arrays in zip(*streams, strict=True))

    return Samples(path.name, min(counts.values()), read_arrays, is_stacked=is_stacked)


def made_up_sample(inputs: Sequence[TensorSpec]) -> Samples:
    """A random sample, never for calibration. Integers may be indices or masks, so they are all 1."""
    random = np.random.default_rng(0)
    shapes = {spec: [size or 0 for size in spec.shape or ()] for spec in inputs}
    sample = {
        spec.name: np.asarray(random.random(shape) if spec.dtype == "float32" else np.ones(shape), spec.dtype)
        for spec, shape in shapes.items()
    }
    return Samples("a made-up sample, as no data was given", 1, lambda: iter([sample]))


def _chained(spec: TensorSpec, arrays: Sequence[_Stored]) -> Iterator[Array]:
    for array in arrays:
        yield from array.samples(spec)


@dataclass(frozen=True)
class _Stored:
    """An array in NumPy's format, in a file of its own or in an archive."""

    path: Path
    member: str | None = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[np.generic]]]:
        with contextlib.ExitStack() as stack, _explain_damage(self.path):
            if self.member is None:
                file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            else:
                file = stack.enter_context(stack.enter_context(zipfile.ZipFile(self.path)).open(self.member))
            formats = np.lib.format
            read = (
                formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
            )
            yield file, *read(file)

    def shape(self) -> tuple[int, ...]:
        with self._opened() as (_, shape, _, _):
            return shape

    def count(self, spec: TensorSpec) -> int:
        """Samples lie along an extra first axis, or along the input's own batch axis."""
        with self._opened() as (_, shape, _, dtype):
            wanted = spec.shape or ()
            if shape[1:] == wanted and shape:
                count = shape[0]
            elif shape == wanted:
                count = 1
            elif wanted and wanted[0] and shape and shape[1:] == wanted[1:] and not shape[0] % wanted[0]:
                count = shape[0] // wanted[0]
            elif wanted == (1, *shape):
                count = 1
            else:
                raise MisfitError(
                    f'"{spec.name}" of {self.path} has shape {spelled(shape)}, and the model takes {spelled(wanted)}.',
                    f"stack the samples along a first axis, as {spelled(('N', *wanted))}",
                )
            spec.check_type(dtype, str(self.path))
            return max(count, 0)

    def samples(self, spec: TensorSpec) -> Iterator[Array]:
        count = self.count(spec)
        wanted = [size or 0 for size in spec.shape or ()]
        with self._opened() as (file, shape, by_columns, dtype):
            size = math.prod(wanted) * dtype.itemsize
            # Stored by columns, a sample is strewn over the whole array.
            whole = (
                np.frombuffer(file.read(), dtype).reshape(shape, order="F").reshape(count, -1) if by_columns else None
            )
            for index in range(count):
                flat = np.frombuffer(file.read(size), dtype) if whole is None else whole[index]
                if flat.nbytes < size:
                    raise EOFError("it is truncated")
                array = spec.converted(flat.reshape(wanted), str(self.path))
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise InputError(
                        f'sample {index} of "{spec.name}" in {self.path} holds NaN or an infinity.',
                        "leave that sample out, or mend the preprocessing that made it",
                    )
                yield array


@contextlib.contextmanager
def _explain_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged, or is not NumPy's format ({str(error)[:120]}).", _SAVE_AGAIN) from None


def _in_file(path: Path) -> dict[str, list[_Stored]]:
    with path.open("rb") as file:
        head = file.read(64)
    refuse_lfs_pointer(path, head)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return {_UNNAMED: [_Stored(path)]}
    if not head.startswith(b"PK"):
        raise InputError(f"{path} is not an .npz or .npy file.", "name one, or a folder of .npy files or of images")
    with _explain_damage(path), zipfile.ZipFile(path) as archive:
        return {member.removesuffix(".npy"): [_Stored(path, member)] for member in archive.namelist()}


def _in_folder(folder: Path, inputs: Sequence[TensorSpec]) -> dict[str, list[_Stored]]:
    """Find each input's arrays: NAME.npy, NAME_7.npy or NAME/7.npy. With one input, any name will do."""
    files = _files(folder, (".npy",))
    if not files:
        raise InputError(f"{folder} holds no .npy files and no images.", "name a folder that does, or an .npz")
    found: dict[str, list[_Stored]] = {}
    names = {spec.name for spec in inputs}
    for file in files:
        relative = file.relative_to(folder).with_suffix("").as_posix()
        guesses = (relative, relative.rpartition("/")[0], re.sub(r"[_.-]?\d+$", "", relative), file.stem)
        found.setdefault(next((name for name in guesses if name in names), _UNNAMED), []).append(_Stored(file))
    return found


def _files(folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """The folder's files, with 2 before 10. Hidden ones, such as those that macOS adds, are left out."""

    def key(path: Path) -> list[tuple[int, str]]:
        return [(int(part), "") if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", path.as_posix())]

    def is_hidden(path: Path) -> bool:
        return any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)

    found = (path for path in folder.rglob("*") if path.suffix.lower() in suffixes)
    return sorted((path for path in found if path.is_file() and not is_hidden(path)), key=key)


def _arrays_for(spec: TensorSpec, found: Mapping[str, list[_Stored]], inputs: int, path: Path) -> list[_Stored]:
    if spec.name in found:
        return found[spec.name]
    if inputs == 1 and _UNNAMED in found:
        return found[_UNNAMED]
    if path.is_dir():
        raise MisfitError(f"{path} has no samples for the input {spec}.", f"put them in {path / spec.name}")
    listed = ", ".join(f'"{name}"' for name in list(found)[:8]) or "nothing"
    raise MisfitError(f"{path} has no array for the input {spec}; it holds {listed}.", "name each array as its input")
