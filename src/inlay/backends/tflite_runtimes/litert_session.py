"""One TFLite file on LiteRT's reference kernels. They compute as firmware does; its faster ones round otherwise."""

import importlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from inlay.backends.tflite_runtimes.session import Edge, TfliteSession
from inlay.errors import needs_micro_extra
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec


class LiteRtSession(TfliteSession):
    """If it is `probed`, a run gives every quantized activation.

    A file that `is_in_float` takes the faster kernels, which differ from the others only by float's own rounding.
    """

    runtime = "LiteRT"

    def __init__(
        self,
        name: str,
        content: bytes,
        channels_last: Collection[str] = (),
        outputs: Collection[TensorSpec] = (),
        *,
        probed: bool = False,
        is_in_float: bool = False,
    ) -> None:
        try:
            self._litert = importlib.import_module("ai_edge_litert.interpreter")
        except ImportError:
            raise needs_micro_extra("running a TFLite file needs LiteRT") from None
        self._content = content
        self._is_probed = probed
        self._kernels = self._litert.OpResolverType.BUILTIN_REF
        if is_in_float:
            self._kernels = self._litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        super().__init__(name, channels_last, outputs)

    def _start(self) -> tuple[list[Edge], list[Edge]]:
        self._interpreter: Any = self._litert.Interpreter(
            model_content=self._content,
            experimental_op_resolver_type=self._kernels,
            experimental_preserve_all_tensors=self._is_probed,
        )
        self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        if self._is_probed:
            outputs = [details for details in self._interpreter.get_tensor_details() if _can_be_probed(details)]
        self._input_indices = [details["index"] for details in inputs]
        self._output_indices = [details["index"] for details in outputs]
        return _edges(inputs), _edges(outputs)

    def _invoke(self, feeds: Sequence[Array]) -> list[Array]:
        for index, array in zip(self._input_indices, feeds, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._output_indices]

    def close(self) -> None:
        self._interpreter = None


def _can_be_probed(details: Mapping[str, Any]) -> bool:
    """Whether a tensor is quantized to int8 or int16, and has any elements."""
    scale, _ = details["quantization"]
    return bool(scale and details["shape"].all()) and details["dtype"] in (np.int8, np.int16)


def _edges(tensors: Sequence[Mapping[str, Any]]) -> list[Edge]:
    edges = []
    for details in tensors:
        dtype = np.dtype(details["dtype"]).name
        shape = tuple(details["shape"].tolist())
        scale, zero_point = details["quantization"]
        edges.append(Edge(details["name"], dtype, shape, scale, zero_point))
    return edges
