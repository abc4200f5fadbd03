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
_CHECK_THE_INPUTS = "check the inputs' values; if they are sound, please report it"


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
    # The scale is 0 if the tensor is not quantized.
    scale: float
    zero_point: int


class TfliteSession(ABC):
    """A session that takes and gives real numbers in the graph's own order, and rounds and transposes at the edge.

    The file's state is kept from run to run, until `reset`.
    """

    # This is the runtime's name, as a sentence would give it.
    runtime: str

    def __init__(self, name: str, channels_last: Collection[str], outputs: Collection[TensorSpec]) -> None:
        self._name = name
        self._channels_last = frozenset(channels_last)
        self._lock = threading.Lock()  # An interpreter has one set of tensors.
        self._specs = {spec.name: spec for spec in outputs}
        try:
            self._inputs, self._outputs = self._start()
        except (RuntimeError, ValueError) as error:
            raise VendorError(self._failure("load", error), _CHECK_THE_INPUTS) from None
        self.output_names = [edge.name for edge in self._outputs]
        self.input_shapes = {edge.name: list(edge.shape) for edge in self._inputs}

    @abstractmethod
    def _start(self) -> tuple[Sequence[Edge], Sequence[Edge]]:
        """Make a new interpreter. Returns its inputs and its outputs."""

    @abstractmethod
    def _invoke(self, feeds: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def close(self) -> None: ...

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        results = self.run_stored(self.stored_inputs(tensors))
        outputs = {}
        for edge, array in zip(self._outputs, results, strict=True):
            outputs[edge.name] = self._as_declared(array, edge)
        return outputs

    def stored_inputs(self, tensors: Mapping[str, Array]) -> list[Array]:
        """The inputs in the file's own order, types and layout."""
        return [self._as_stored(tensors[edge.name], edge) for edge in self._inputs]

    def run_stored(self, feeds: Sequence[Array]) -> list[Array]:
        """Run on inputs as the file holds them, and return its outputs likewise."""
        with self._lock:
            try:
                return self._invoke(feeds)
            except (RuntimeError, ValueError) as error:
                raise RunError(self._failure("run", error), _CHECK_THE_INPUTS) from None

    def reset(self) -> None:
        """Neither runtime's own reset gives variables their first values again, and a new interpreter does."""
        with self._lock:
            self._start()

    def _as_stored(self, array: Array, edge: Edge) -> Array:
        """An input of the graph, in the file's type and layout."""
        if edge.scale and array.dtype.kind == "f":
            limits = np.iinfo(edge.dtype)
            steps = np.rint(np.nan_to_num(array) / np.float32(edge.scale))
            array = np.clip(steps + edge.zero_point, limits.min, limits.max)
        elif edge.scale and array.dtype.name == "uint8" and edge.dtype != "uint8":
            array = array.astype(np.int16) - 128
        if edge.name in self._channels_last:
            array = np.moveaxis(array, 1, -1)
        return np.array(array, edge.dtype, order="C").reshape(edge.shape)

    def _as_declared(self, array: Array, edge: Edge) -> Array:
        """An output of the file, in the graph's type and layout. With no spec, a quantized one becomes float."""
        spec = self._specs.get(edge.name)
        if spec is not None:
            dtype = spec.dtype
            if spec.shape == ():
                array = array.reshape(())
        elif edge.scale:
            dtype = "float32"
        else:
            dtype = array.dtype.name

        if edge.scale and dtype == "float32":
            array = (array.astype(np.float32) - edge.zero_point) * np.float32(edge.scale)
        elif edge.scale and dtype == "uint8" and array.dtype.name != "uint8":
            array = array.astype(np.int16) + 128
        if edge.name in self._channels_last:
            array = np.moveaxis(array, -1, 1)
        return np.array(array, dtype, order="C")

    def _failure(self, action: str, error: Exception) -> str:
        in_one_line = " ".join(str(error).split())
        return f"{self.runtime} could not {action} {self._name}: {in_one_line[:400]}"
