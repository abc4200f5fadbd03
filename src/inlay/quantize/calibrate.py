"""Measure the range of every tensor of a float graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.builder import unbound_weights


class Range(NamedTuple):
    low: float
    high: float


class RangeObserver:
    """Runs a graph on samples and keeps only each tensor's extremes, so memory does not grow with their number.

    It takes `model` over and changes it.
    """

    def __init__(self, model: ir.Model, weights: Mapping[str, Array]) -> None:
        graph = model.graph
        self._outputs = [str(value.name) for value in graph.outputs]
        watched = [value for node in graph for value in node.outputs]
        self._watched = [str(value.name) for value in watched]
        for value in watched:
            for op_type in ("ReduceMin", "ReduceMax"):
                extreme = ir.val(f"{value.name}/{op_type}", ir.DataType.FLOAT, [])
                graph.append(ir.node(op_type, [value], {"keepdims": 0}, outputs=[extreme]))
                graph.outputs.append(extreme)
        # Fed as inputs, weights are never copied into a protobuf, which could not hold more than 2 GiB.
        self._weights = {}
        for weight in unbound_weights(graph):
            name = str(weight.name)
            graph.inputs.append(graph.initializers.pop(name))
            self._weights[name] = np.ascontiguousarray(weights[name])
        options = ort.SessionOptions()
        options.log_severity_level = 3
        options.enable_cpu_mem_arena = False
        # Idle threads that spin would take the cores from NumPy between runs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = ort.InferenceSession(
            ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        self._low = np.full(len(watched), np.inf)
        self._high = np.full(len(watched), -np.inf)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = self._session.run(None, {**feeds, **self._weights})
        extremes = np.array(results[len(self._outputs) :]).reshape(-1, 2)
        broken = np.flatnonzero(~np.isfinite(extremes).all(axis=1))
        if broken.size:
            raise InputError(
                f'tensor "{self._watched[broken[0]]}" overflows or is NaN when the float model runs.',
                "check that the model's weights are whole, and that it runs in float32",
            )
        self._low = np.minimum(self._low, extremes[:, 0])
        self._high = np.maximum(self._high, extremes[:, 1])
        return dict(zip(self._outputs, results, strict=False))

    @property
    def ranges(self) -> dict[str, Range]:
        extremes = zip(self._watched, self._low, self._high, strict=True)
        return {name: Range(float(low), float(high)) for name, low, high in extremes}
