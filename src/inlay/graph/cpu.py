"""Run a graph that is in memory on ONNX Runtime's CPU provider."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.extract import ancestors, extract
from inlay.graph.tensors import fed_as
from inlay.graph.unsigned_weights import make_weights_unsigned
from inlay.graph.values import name_of

# Smaller constants stay in the model, where shape inference may need them.
_LEAST_FED_SIZE = 4096


def _options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    # Nodes run as the graph lists them, so that a tensor is freed as soon as its readers have run.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Idle threads that spin would take the cores from NumPy between runs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _turn_weights_into_inputs(graph: ir.Graph, unbound: Mapping[str, Array]) -> dict[str, Array]:
    """Returns the arrays to feed to the new inputs."""
    weights = {}
    for name, value in graph.initializers.items():
        tensor = value.const_value
        if tensor is None:
            weights[name] = np.ascontiguousarray(unbound[name])
        elif tensor.size >= _LEAST_FED_SIZE and tensor.dtype.numpy().kind in "biuf":
            weights[name] = np.ascontiguousarray(tensor.numpy())
        elif isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.tensor(np.array(tensor.numpy()), tensor.dtype)
    for name in weights:
        graph.inputs.append(graph.initializers.pop(name))
    return weights


class CpuModel:
    """Runs a model, which it takes over and changes. Every operator is computed as the graph spells it.

    Weights are fed as inputs, so they are never copied into a protobuf, which could not hold more than 2 GiB.
    """

    def __init__(self, model: ir.Model, unbound: Mapping[str, Array] | None = None, *, threads: int = 0) -> None:
        graph = model.graph
        self._name = graph.name
        self._inputs = {name_of(value): tuple(value.shape or ()) for value in graph.inputs}
        make_weights_unsigned(model)
        self._weights = _turn_weights_into_inputs(graph, unbound or {})
        options = _options()
        options.intra_op_num_threads = threads
        try:
            serialized = ir.to_proto(model).SerializeToString()
            self._session = ort.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise self._failure("load", error, "check it with `onnx.checker`, or export it again") from None
        self.outputs = self._session.get_outputs()

    def run(self, tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Run on those of `tensors` that the graph reads."""
        try:
            arrays = self._session.run(None, fed_as(self._inputs, tensors) | self._weights)
        except Exception as error:
            raise self._failure("run", error, "check the samples' values, and any --shape") from None
        return {output.name: array for output, array in zip(self.outputs, arrays, strict=True)}

    def _failure(self, action: str, error: Exception, next_step: str) -> InputError:
        return InputError(f"ONNX Runtime cannot {action} {self._name}: {str(error).strip()[:400]}", next_step)


def model_computing(graph: ir.Graph, tensor_names: Collection[str], name: str) -> CpuModel | None:
    """The part of the graph that computes these tensors, or None if they are all inputs."""
    outputs = []
    for node in graph:
        for value in node.outputs:
            if value.name in tensor_names:
                outputs.append(value)
    if not outputs:
        return None
    needed = ancestors(outputs)
    nodes = [node for node in graph if node in needed]
    return CpuModel(extract(nodes, name, outputs))
