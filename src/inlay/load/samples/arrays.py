"""Arrays in files, read one sample at a time: NumPy's format, ONNX's TensorProto, and raw bytes."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from inlay.errors import InputError
from inlay.files import refuse_lfs_pointer
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec, spelled

_SAVE_AGAIN = "save the samples again, as with numpy.savez(path, name=array)"
# Beyond this, every float32 is whole, and not every whole number is a float32.
_LARGEST_EXACT_FLOAT = 2**24
_DAMAGE = (ValueError, TypeError, EOFError, RuntimeError, SyntaxError, OverflowError, OSError)


class MisfitError(InputError):
    """The samples are sound, but are not for these inputs."""


@dataclass(frozen=True)
class StoredArray(ABC):
    """An array in a file, with the `name` by which that file calls it."""

    path: Path
    name: str

    @abstractmethod
    def layout(self, spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        """The array's shape and type. Raw bytes have none but what the input suggests."""

    @abstractmethod
    def rows(self, spec: TensorSpec, count: int) -> Iterator[Array]:
        """The array's elements, in `count` equal runs."""

    def count(self, spec: TensorSpec) -> int:
        """How many samples it holds for the input. The wrong shape or type is refused."""
        count = self.count_by_shape(spec)
        _, dtype = self.layout(spec)
        spec.check_type(dtype, str(self.path))
        return count

    def count_by_shape(self, spec: TensorSpec) -> int:
        """Samples lie along an extra first axis, or along the input's own batch axis."""
        shape, _ = self.layout(spec)
        wanted = spec.shape or ()
        batch = wanted[0] if wanted else None
        if shape and shape[1:] == wanted:
            count = shape[0]
        elif shape == wanted or wanted == (1, *shape):
            count = 1
        elif batch and shape and shape[1:] == wanted[1:] and shape[0] % batch == 0:
            count = shape[0] // batch
        else:
            raise self._misfit(spec, shape)
        return max(count, 0)

    def fits(self, spec: TensorSpec) -> bool:
        try:
            return self.count(spec) > 0
        except InputError:
            return False

    def samples(self, spec: TensorSpec) -> Iterator[Array]:
        shape = shape_of(spec)
        for index, row in enumerate(self.rows(spec, self.count(spec))):
            array = spec.converted(row.reshape(shape), str(self.path))
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(
                    f'sample {index} of "{spec.name}" in {self.path} holds NaN or an infinity.',
                    "leave that sample out, or mend the preprocessing that made it",
                )
            yield array

    def _misfit(self, spec: TensorSpec, shape: tuple[int, ...]) -> MisfitError:
        wanted = spec.shape or ()
        cause = f'"{spec.name}" of {self.path} has shape {spelled(shape)}, and the model takes {spelled(wanted)}.'
        if len(wanted) >= 3 and shape[-3:] != wanted[-3:]:
            if shape[-3:] == (*wanted[-2:], wanted[-3]):
                orders = "The samples are channels-last, and the model is channels-first."
                return MisfitError(f"{cause} {orders}", "save numpy.moveaxis(samples, -1, -3)")
            if shape[-3:] == (wanted[-1], *wanted[-3:-1]):
                orders = "The samples are channels-first, and the model is channels-last."
                return MisfitError(f"{cause} {orders}", "save numpy.moveaxis(samples, -3, -1)")
        return MisfitError(cause, f"stack the samples along a first axis, as {spelled(('N', *wanted))}")


@dataclass(frozen=True)
class NumpyArray(StoredArray):
    """An array that has a file of its own, or is a `member` of an archive."""

    member: str | None = None

    def layout(self, spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        with self._opened() as (_, shape, _, dtype):
            return shape, dtype

    def rows(self, spec: TensorSpec, count: int) -> Iterator[Array]:
        with self._opened() as (file, shape, by_columns, dtype):
            if by_columns and count:  # A sample is then strewn over the whole array.
                whole = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
                yield from whole.reshape(count, -1)
                return
            for _ in range(count):
                size = math.prod(shape) // count * dtype.itemsize
                content = file.read(size)
                if len(content) < size:
                    raise EOFError("it is truncated")
                yield np.frombuffer(content, dtype)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], tuple[int, ...], bool, np.dtype[np.generic]]]:
        with contextlib.ExitStack() as stack, _explain_damage(self.path):
            if self.member is None:
                file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            else:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                file = stack.enter_context(archive.open(self.member))
            if np.lib.format.read_magic(file) == (1, 0):
                shape, by_columns, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, by_columns, dtype = np.lib.format.read_array_header_2_0(file)
            yield file, shape, by_columns, dtype


@dataclass(frozen=True)
class ProtoArray(StoredArray):
    """One of the .pb files of ONNX's test_data_set_N."""

    def layout(self, spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        _, array = read_tensor_proto(self.path)
        return array.shape, array.dtype

    def rows(self, spec: TensorSpec, count: int) -> Iterator[Array]:
        if count:
            _, array = read_tensor_proto(self.path)
            yield from array.reshape(count, -1)


@dataclass(frozen=True)
class RawArray(StoredArray):
    """One sample as Qualcomm's tools take it: float32 for any input, unless it is in the input's own type."""

    def layout(self, spec: TensorSpec) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        array = self._read(spec)
        return array.shape, array.dtype

    def rows(self, spec: TensorSpec, count: int) -> Iterator[Array]:
        yield self._read(spec)

    def _read(self, spec: TensorSpec) -> Array:
        shape = shape_of(spec)
        size = self.path.stat().st_size
        if size == 4 * math.prod(shape):
            floats = np.fromfile(self.path, "<f4").reshape(shape)
            if np.dtype(spec.dtype).kind == "f":
                return floats
            return self._integers(floats, spec)
        if size == np.dtype(spec.dtype).itemsize * math.prod(shape):
            return np.fromfile(self.path, spec.dtype).reshape(shape)
        raise MisfitError(
            f"{self.path} has {size:,} bytes, and the input {spec} takes {4 * math.prod(shape):,} in float32.",
            "write one sample a file, with array.astype('float32').tofile(path)",
        )

    def _integers(self, floats: Array, spec: TensorSpec) -> Array:
        """The file's words are whole numbers in float32, or else 32-bit integers, which as floats are seldom whole."""
        if spec.dtype == "uint32":
            integers = floats.view("<u4")
        else:
            integers = floats.view("<i4")
        if not np.isfinite(floats).all() or (floats != np.rint(floats)).any():
            return integers
        largest = float(np.abs(floats).max(initial=0))
        if largest <= _LARGEST_EXACT_FLOAT:
            return floats.astype(np.int64)
        integer_type = "int64" if spec.dtype == "bool" else spec.dtype
        if largest > np.iinfo(integer_type).max:
            return integers
        place = np.abs(floats).argmax()
        raise InputError(
            f"{self.path} holds {floats.flat[place]:,.0f} if it is float32, and {integers.flat[place]:,} if it is "
            f"{integers.dtype}, and the input {spec} could take either.",
            "save it with numpy.save, which records the type",
        )


def shape_of(spec: TensorSpec) -> list[int]:
    """The input's shape, with 0 for any size that is not fixed."""
    return [size or 0 for size in spec.shape or ()]


def stored_arrays(path: Path) -> list[StoredArray]:
    """The arrays in a file of any of the formats."""
    suffix = path.suffix.lower()
    if suffix == ".raw":
        return [RawArray(path, path.stem)]
    if suffix == ".pb":
        name, _ = read_tensor_proto(path)
        return [ProtoArray(path, name or path.stem)]
    return numpy_arrays(path)


def numpy_arrays(path: Path) -> list[StoredArray]:
    """Those of an .npy or .npz file, whatever its suffix. An .npy file's one array is named after the file."""
    with path.open("rb") as file:
        head = file.read(64)
    refuse_lfs_pointer(path, head)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return [NumpyArray(path, path.stem)]
    if not head.startswith(b"PK"):
        raise InputError(
            f"{path} is not an .npz or .npy file.", "name one, an image, an input_list.txt, or a folder of samples"
        )
    with _explain_damage(path), zipfile.ZipFile(path) as archive:
        return [NumpyArray(path, member.removesuffix(".npy"), member) for member in archive.namelist()]


def read_tensor_proto(path: Path) -> tuple[str, Array]:
    """The tensor's own name, which may be empty, and its values."""
    import onnx  # Running a bundle on arrays does not load it.

    try:
        proto = onnx.load_tensor(path, format="protobuf")
        if proto.data_location == proto.EXTERNAL:
            raise ValueError("its data lies in another file")
        return proto.name, onnx.numpy_helper.to_array(proto)
    except Exception as error:  # Protobuf's errors and ONNX's have no common base.
        raise InputError(f"{path} is damaged, or is not an ONNX tensor ({str(error)[:120]}).", _SAVE_AGAIN) from None


@contextlib.contextmanager
def _explain_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged, or is not NumPy's format ({str(error)[:120]}).", _SAVE_AGAIN) from None
