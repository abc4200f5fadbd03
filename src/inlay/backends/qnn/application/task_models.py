"""`task.onnx`: a task's steps on the host, joined to a graph's stages."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay.backends.handover import TaskGraph, WholeTask
from inlay.bundle.manifest import Manifest, StoredComponent
from inlay.bundle.pending import PendingBundle
from inlay.graph.expressions import Expr, HostEdge, HostGraph
from inlay.graph.values import dims, name_of

TASK = "task.onnx"


@dataclass(frozen=True)
class TaskModel:
    file: str
    steps: TaskGraph
    # This file has the network alone.
    network: str
    # These are under the names that the task has for them.
    inputs: Mapping[str, HostEdge]
    outputs: Mapping[str, HostEdge]


def beside_the_provider(task: WholeTask, manifest: Manifest) -> WholeTask:
    """The provider leaves the host's steps alone only in a model that has a compiled stage."""
    if all(manifest.compiled and manifest.components[steps.component].partitions for steps in task.graphs):
        return task
    why = (
        f"There is no {TASK}, as nothing is compiled for the NPU, and the provider would then take the task's "
        "own steps too, which it cannot run. Export a compiled bundle, or use `--for cpu`."
    )
    return WholeTask(notes=[why])


def write_task_models(
    pending: PendingBundle, manifest: Manifest, models: Mapping[str, str], task: WholeTask
) -> list[TaskModel]:
    """`models` has the file of each component, which the pending bundle holds."""
    written: list[TaskModel] = []
    for steps in task.graphs:
        file = f"task_{steps.component}.onnx" if written else TASK
        network = models[steps.component]
        host, model = _around_the_network(pending.folder / network, manifest.components[steps.component], steps)
        ir.save(model, pending.add(file, "application"))
        written.append(TaskModel(file, steps, network, host.inputs, host.outputs))
    return written


def _around_the_network(file: Path, component: StoredComponent, steps: TaskGraph) -> tuple[HostGraph, ir.Model]:
    model = ir.load(file)
    network = model.graph
    host = HostGraph(_tensor_names(network))

    def run_network(inputs: Mapping[str, Expr]) -> dict[str, Expr]:
        fed = _as_held(inputs, network, component)
        for value in network.inputs:
            value.replace_all_uses_with(fed[name_of(value)].value, replace_graph_outputs=True)
        outputs = list(network.outputs)
        weights = list(network.initializers.values())
        nodes = list(network)
        network.outputs.clear()
        network.initializers.clear()
        network.remove(nodes)
        for value in weights:
            host.body.register_initializer(value)
        host.body.extend(nodes)
        return {name_of(value): Expr(host, value, _dtype_of(value)) for value in outputs}

    steps.write(host, run_network)
    host.body.opset_imports.update(network.opset_imports)
    functions = list(model.functions.values())
    return host, ir.Model(host.body, ir_version=model.ir_version, producer_name="inlay", functions=functions)


def host_steps_alone(folder: Path, component: StoredComponent, task: TaskModel) -> ir.Model:
    """The task without its network, whose inputs it gives, and whose outputs it takes."""
    model = ir.load(folder / task.network)
    network = model.graph
    host = HostGraph(_tensor_names(network))

    def stand_aside(inputs: Mapping[str, Expr]) -> dict[str, Expr]:
        for tensor in _as_held(inputs, network, component).values():
            host.body.outputs.append(tensor.value)
        outputs = {}
        for output in network.outputs:
            value = ir.val(output.name, type=output.type, shape=output.shape)
            host.body.inputs.append(value)
            outputs[name_of(value)] = Expr(host, value, _dtype_of(value))
        return outputs

    task.steps.write(host, stand_aside)
    return ir.Model(host.body, ir_version=model.ir_version, producer_name="inlay")


def _as_held(inputs: Mapping[str, Expr], network: ir.Graph, component: StoredComponent) -> dict[str, Expr]:
    """The network's inputs, with the names, types and shapes of its file."""
    stored = {tensor.name: tensor for tensor in component.inputs}
    held = {}
    for value in network.inputs:
        tensor = inputs[name_of(value)]
        integers = stored[name_of(value)].integers
        if integers and stored[name_of(value)].is_held_as_integers and tensor.dtype.kind == "f":
            limits = np.iinfo(integers.dtype)
            tensor = ((tensor / integers.scale).round() + integers.zero_point).clip(limits.min, limits.max)
        # The last step is a Reshape even where the shape is right. ONNX Runtime keeps that node, and so its name.
        tensor = tensor.astype(_dtype_of(value)).reshape(*dims(value))
        tensor.value.name = value.name
        tensor.value.type = value.type
        tensor.value.shape = value.shape
        held[name_of(value)] = tensor
    return held


def _tensor_names(network: ir.Graph) -> set[str]:
    names = {name_of(value) for value in network.inputs}
    for node in network:
        names.update(name_of(value) for value in node.outputs)
    return names


def _dtype_of(value: ir.Value) -> np.dtype[np.generic]:
    assert value.dtype is not None
    return value.dtype.numpy()
