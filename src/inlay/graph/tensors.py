"""What a model's inputs and outputs must look like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array

MAX_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Integers:
    """How a quantized TFLite file takes a float input: real = scale * (integer - zero_point)."""

    dtype: str
    scale: float
    zero_point: int


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # NumPy's name
    shape: tuple[int | None, ...] | None  # None for what only a run can tell
    integers: Integers | None = field(default=None, compare=False)  # It may also be given as these.

    def __str__(self) -> str:
        return f'"{self.name}" {self.dtype}{spelled(self.shape)}'

    def check_type(self, dtype: np.dtype[np.generic], where: str) -> None:
        """Floats of any width stand for each other, and so do integers. Booleans stand for 0 and 1 of any type."""
        if self.integers and dtype == self.integers.dtype:
            return
        if dtype.kind not in ("bf" if np.dtype(self.dtype).kind == "f" else "biu"):
            raise InputError(
                f'"{self.name}" of {where} is {dtype}, and the model takes {self.dtype}.',
                f"preprocess it as the model expects, into {self.dtype}",
            )

    def converted(self, array: Array, where: str) -> Array:
        if array.dtype == self.dtype:
            return array
        self.check_type(array.dtype, where)
        if self.integers and array.dtype.kind in "iu":
            return (array.astype(np.float32) - self.integers.zero_point) * np.float32(self.integers.scale)
        with np.errstate(over="ignore"):
            result = array.astype(self.dtype)
        if array.dtype.kind != "f" and not np.array_equal(result, array):
            raise InputError(
                f'"{self.name}" of {where} has values that do not fit the model\'s {self.dtype}.', "check its values"
            )
        return result

    def shaped(self, array: Array) -> Array:
        """The output in its own shape, where the graph held it as a matrix for having too many axes."""
        is_flat = self.shape is not None and array.ndim < len(self.shape) and None not in self.shape
        return array.reshape([size or 0 for size in self.shape or ()]) if is_flat else array


def fed_as(shapes: Mapping[str, Sequence[object]], tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The tensors that a graph reads. It takes an input that has too many axes for the NPU as a matrix."""
    return {
        name: tensors[name].reshape(-1, tensors[name].shape[-1])
        if len(shape) == 2 < tensors[name].ndim
        else tensors[name]
        for name, shape in shapes.items()
    }


def spelled(shape: Sequence[int | str | None] | None) -> str:
    return "[?]" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def refuse_another_value(name: str, fixed: Sequence[float], given: Array, where: str) -> None:
    """Hold an input that the build made a constant to that constant."""
    is_number = given.dtype.kind in "biuf" and given.size == len(fixed)
    if not is_number or not np.allclose(given.ravel(), fixed, rtol=1e-6 if given.dtype.kind == "f" else 0, atol=0):
        raise InputError(
            f'"{name}" of {where} is {given.ravel()[:8].tolist()}, and the bundle has it fixed at {list(fixed)[:8]}.',
            f"leave it out, or build again with another --set {name}=VALUE",
        )
