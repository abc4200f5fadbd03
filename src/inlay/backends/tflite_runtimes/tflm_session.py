"""One TFLite file on TensorFlow Lite Micro, for the few that only it can run."""

import importlib
from collections.abc import Collection, Sequence
from typing import Any

from inlay.backends.tflite_runtimes.session import TFLM, Edge, TfliteSession
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.tflite.arena import ample_arena
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.objects import Flatbuffer, Tensor


class TflmSession(TfliteSession):
    runtime = TFLM

    def __init__(
        self, name: str, file: Flatbuffer, channels_last: Collection[str] = (), outputs: Collection[TensorSpec] = ()
    ) -> None:
        self._file = for_tflm(file)
        self._content = to_bytes(self._file)
        super().__init__(name, channels_last, outputs)

    def _start(self) -> tuple[list[Edge], list[Edge]]:
        runtime = importlib.import_module("tflite_micro").runtime
        self._interpreter: Any = runtime.Interpreter.from_bytes(self._content, arena_size=ample_arena(self._file))
        inputs = [_edge(tensor) for tensor in self._file.inputs]
        outputs = [_edge(tensor) for tensor in self._file.outputs]
        return inputs, outputs

    def _invoke(self, feeds: Sequence[Array]) -> list[Array]:
        for index, array in enumerate(feeds):
            self._interpreter.set_input(array, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(len(self._file.outputs))]

    def close(self) -> None:
        self._interpreter = None


def _edge(tensor: Tensor) -> Edge:
    scale, zero_point = tensor.encoding or (0, 0)
    return Edge(tensor.name, tensor.dtype, tensor.shape, float(scale), int(zero_point))
