"""One TFLite file, run on the CPU as firmware would compute it."""

import importlib.util
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from inlay.errors import VendorError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec

TFLM = "TensorFlow Lite Micro"
WHERE_TFLM_INSTALLS = 'the "micro" extra brings it on x86-64 Linux, where it has wheels'


def has_tflm() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


class RunError(VendorError):
    """A kernel refused its values, as a division does a zero."""


class MissingKernelError(VendorError):
    """No runtime on this machine has one of the file's operators."""


class Edge(NamedTuple):
    """An input or output, as the file holds it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scale: float  # 0 if it is not quantized
    zero_point: int


class TfliteSession(ABC):
    """A session that takes and gives real numbers in the graph's own order, and rounds and transposes at the edge.

    The file's state is kept from run to run, until `reset`.
    """

    runtime: str  # its name in a sentence

    def __init__(self, name: str, channels_last: Collection[str], outputs: Collection[TensorSpec]) -> None:
        self._name = name
        self._channels_last = frozenset(channels_last)
        self._lock = threading.Lock()  # An interpreter has one set of tensors.
        self._specs = {spec.name: spec for spec in outputs}
        try:
            self._inputs, self._outputs = self._start()
        except (RuntimeError, ValueError) as error:
            raise self._failure("load", error) from None
        self.output_names = [each.name for each in self._outputs]
        self.input_shapes = {each.name: list(each.shape) for each in self._inputs}

    @abstractmethod
    def _start(self) -> tuple[Sequence[Edge], Sequence[Edge]]:
        """Make a new interpreter. Returns its inputs and its outputs."""

    @abstractmethod
    def _invoke(self, feeds: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        results = self.run_stored(self.stored_inputs(tensors))
        return {each.name: self._real(array, each) for each, array in zip(self._outputs, results, strict=True)}

    def stored_inputs(self, tensors: Mapping[str, Array]) -> list[Array]:
        """The inputs in the file's own order, types and layout."""
        return [self._stored(tensors[each.name], each) for each in self._inputs]

    def run_stored(self, feeds: Sequence[Array]) -> list[Array]:
        with self._lock:
            try:
                return self._invoke(feeds)
            except (RuntimeError, ValueError) as error:
                raise self._failure("run", error) from None

    def reset(self) -> None:
        """Neither runtime's own reset gives variables their first values again, and a new interpreter does."""
        with self._lock:
            self._start()

    def _stored(self, array: Array, edge: Edge) -> Array:
        if edge.scale and array.dtype.kind == "f":
            limits = np.iinfo(edge.dtype)
            steps = np.rint(np.nan_to_num(array) / np.float32(edge.scale))
            array = np.clip(steps + edge.zero_point, limits.min, limits.max)
        elif edge.scale and array.dtype.name == "uint8" != edge.dtype:
            array = array.astype(np.int16) - 128
        array = np.moveaxis(array, 1, -1) if edge.name in self._channels_last else array
        return np.array(array, edge.dtype, order="C").reshape(edge.shape)

    def _real(self, array: Array, edge: Edge) -> Array:
        spec = self._specs.get(edge.name)
        dtype = spec.dtype if spec else "float32" if edge.scale else array.dtype
        array = array.reshape(()) if spec and spec.shape == () else array
        if edge.scale and dtype == "float32":
            array = (array.astype(np.float32) - edge.zero_point) * np.float32(edge.scale)
        elif edge.scale and dtype == "uint8" != array.dtype:
            array = array.astype(np.int16) + 128
        return np.array(np.moveaxis(array, -1, 1) if edge.name in self._channels_last else array, dtype, order="C")

    def _failure(self, action: str, error: Exception) -> VendorError:
        return (RunError if action == "run" else VendorError)(
            f"{self.runtime} could not {action} {self._name}: {' '.join(str(error).split())[:400]}",
            "check the inputs' values; if they are sound, please report it",
        )
