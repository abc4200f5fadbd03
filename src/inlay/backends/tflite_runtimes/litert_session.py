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
    """If it is `probed`, a run gives every quantized activation."""

    runtime = "LiteRT"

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
            self._litert = importlib.import_module("ai_edge_litert.interpreter")
        except ImportError:
            raise needs_micro_extra("running a TFLite file needs LiteRT") from None
        self._content = content
        self._is_probed = probed
        super().__init__(name, channels_last, outputs)

    def _start(self) -> tuple[list[Edge], list[Edge]]:
        self._interpreter: Any = self._litert.Interpreter(
            model_content=self._content,
            experimental_op_resolver_type=self._litert.OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=self._is_probed,
        )
        self._interpreter.allocate_tensors()
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        if self._is_probed:
            tensors = self._interpreter.get_tensor_details()
            quantized = (each for each in tensors if each["quantization"][0] and each["shape"].all())
            outputs = [each for each in quantized if each["dtype"] in (np.int8, np.int16)]
        self._indices = [each["index"] for each in inputs], [each["index"] for each in outputs]
        return list(map(_edge, inputs)), list(map(_edge, outputs))

    def _invoke(self, feeds: Sequence[Array]) -> list[Array]:
        inputs, outputs = self._indices
        for index, array in zip(inputs, feeds, strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return list(map(self._interpreter.get_tensor, outputs))

    def close(self) -> None:
        self._interpreter = None


def _edge(details: Mapping[str, Any]) -> Edge:
    shape = tuple(details["shape"].tolist())
    return Edge(details["name"], np.dtype(details["dtype"]).name, shape, *details["quantization"])
