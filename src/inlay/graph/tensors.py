"""What a model's inputs and outputs must look like."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from inlay.errors import InputError
from inlay.graph.arrays import Array

MAX_ELEMENTS = 2**31 - 1
FrameFormat = Literal["rgb8", "bgr8", "nv12"]


@dataclass(frozen=True)
class Integers:
    """How a quantized TFLite file takes a float input: real = scale * (integer - zero_point)."""

    dtype: str
    scale: float
    zero_point: int

    def rounded(self, real: Array) -> Array:
        limits = np.iinfo(self.dtype)
        steps = np.rint(real / np.float32(self.scale)) + self.zero_point
        return np.asarray(steps.clip(limits.min, limits.max), self.dtype)


@dataclass(frozen=True)
class TensorSpec:
    name: str
    # This is the name that NumPy gives the type.
    dtype: str
    # A size, or the whole shape, is None where only a run can tell it.
    shape: tuple[int | None, ...] | None
    # The tensor may also be given as these integers.
    integers: Integers | None = field(default=None, compare=False)
    # It holds a camera's frame in this format.
    frame: FrameFormat | None = None
    # A TFLite file's signature has a name of its own for the tensor, and users may go by either.
    signature_name: str | None = field(default=None, compare=False)

    @property
    def public_name(self) -> str:
        return self.signature_name or self.name

    def __str__(self) -> str:
        return f'"{self.public_name}" {self.dtype}{spelled(self.shape)}'

    def check_type(self, dtype: np.dtype[np.generic], where: str) -> None:
        """Floats of any width stand for each other, and so do integers. Booleans stand for 0 and 1 of any type."""
        if self.integers and dtype == self.integers.dtype:
            return
        if np.dtype(self.dtype).kind == "f":
            accepted_kinds = "bf"
        else:
            accepted_kinds = "biu"
        if dtype.kind not in accepted_kinds:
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
        if self.shape is None or array.ndim >= len(self.shape):
            return array
        fixed_sizes = [size for size in self.shape if size is not None]
        if len(fixed_sizes) < len(self.shape):
            return array
        return array.reshape(fixed_sizes)


def fed_as(shapes: Mapping[str, Sequence[object]], tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The tensors that a graph reads. It takes an input that has too many axes for the NPU as a matrix."""
    feeds = {}
    for name, shape in shapes.items():
        array = tensors[name]
        if len(shape) == 2 and array.ndim > 2:
            array = array.reshape(-1, array.shape[-1])
        feeds[name] = array
    return feeds


def spelled(shape: Sequence[int | str | None] | None) -> str:
    """A shape as messages write it, such as [batch, 3, ?]."""
    if shape is None:
        return "[?]"
    sizes = []
    for size in shape:
        if size is None:
            sizes.append("?")
        else:
            sizes.append(str(size))
    return f"[{', '.join(sizes)}]"


def refuse_another_value(name: str, fixed: Sequence[float], given: Array, where: str) -> None:
    """Refuse any other value for an input that the build has made a constant."""
    if given.dtype.kind in "biuf" and given.size == len(fixed):
        tolerance = 1e-6 if given.dtype.kind == "f" else 0
        if np.allclose(given.ravel(), fixed, rtol=tolerance, atol=0):
            return
    raise InputError(
        f'"{name}" of {where} is {given.ravel()[:8].tolist()}, and the bundle has it fixed at {list(fixed)[:8]}.',
        f"leave it out, or build again with another --set {name}=VALUE",
    )
