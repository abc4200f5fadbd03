"""One TFLite file on LiteRT's reference kernels. They compute as firmware does; its faster ones round otherwise."""

import importlib
import threading
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from inlay.errors import VendorError, needs_micro_extra
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec

_Details = Mapping[str, Any]


class RunError(VendorError):
    """A kernel refused its values, as a division does a zero."""


class LiteRtSession:
    """A session that takes and gives real numbers in the graph's own order, and rounds and transposes at the edge."""

    def __init__(
        self,
        name: str,
        content: bytes,
        channels_last: Collection[str] = (),
        outputs: Collection[TensorSpec] = (),
        *,
        probed: bool = False,
    ) -> None:
        try:
            litert = importlib.import_module("ai_edge_litert.interpreter")
        except ImportError:
            raise needs_micro_extra("running a TFLite file needs LiteRT") from None
        self._name = name
        self._channels_last = frozenset(channels_last)
        self._lock = threading.Lock()
        self._specs = {spec.name: spec for spec in outputs}
        try:
            with warnings.catch_warnings(action="ignore"):
                self._interpreter: Any = litert.Interpreter(
                    model_content=content,
                    experimental_op_resolver_type=litert.OpResolverType.BUILTIN_REF,
                    experimental_preserve_all_tensors=probed,
                )
            self._interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise self._failure("load", error) from None
        self._inputs = self._interpreter.get_input_details()
        self._outputs = self._interpreter.get_output_details()
        if probed:
            tensors = self._interpreter.get_tensor_details()
            self._outputs = [each for each in tensors if each["quantization"][0] and each["dtype"] == np.int8]
        self.output_names = [each["name"] for each in self._outputs]
        self.input_shapes = {each["name"]: list(each["shape"]) for each in self._inputs}

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        feeds = [self._stored(tensors[each["name"]], each) for each in self._inputs]
        with self._lock:  # An interpreter has one set of tensors.
            try:
                for each, array in zip(self._inputs, feeds, strict=True):
                    self._interpreter.set_tensor(each["index"], array)
                self._interpreter.invoke()
            except (RuntimeError, ValueError) as error:
                raise self._failure("run", error) from None
            results = [self._interpreter.get_tensor(each["index"]) for each in self._outputs]
        return {each["name"]: self._real(array, each) for each, array in zip(self._outputs, results, strict=True)}

    def close(self) -> None:
        self._interpreter = None

    def _stored(self, array: Array, details: _Details) -> Array:
        scale, zero_point = details["quantization"]
        if scale and array.dtype.kind == "f":
            limits = np.iinfo(details["dtype"])
            array = np.clip(np.rint(np.nan_to_num(array) / np.float32(scale)) + zero_point, limits.min, limits.max)
        elif scale and array.dtype == np.uint8 != details["dtype"]:
            array = array.astype(np.int16) - 128
        array = np.moveaxis(array, 1, -1) if details["name"] in self._channels_last else array
        return np.array(array, details["dtype"], order="C").reshape(details["shape"])

    def _real(self, array: Array, details: _Details) -> Array:
        scale, zero_point = details["quantization"]
        spec = self._specs.get(details["name"])
        dtype = spec.dtype if spec else "float32" if scale else array.dtype
        array = array.reshape(()) if spec and spec.shape == () else array
        if scale and dtype == "float32":
            array = (array.astype(np.float32) - zero_point) * np.float32(scale)
        elif scale and dtype == "uint8" != array.dtype:
            array = array.astype(np.int16) + 128
        return np.array(
            np.moveaxis(array, -1, 1) if details["name"] in self._channels_last else array, dtype, order="C"
        )

    def _failure(self, action: str, error: Exception) -> VendorError:
        return (RunError if action == "run" else VendorError)(
            f"LiteRT could not {action} {self._name}: {' '.join(str(error).split())[:400]}",
            "check the inputs' values; if they are sound, please report it",
        )
