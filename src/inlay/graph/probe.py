"""Run a float model with some of its tensors read, replaced or disturbed."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.cpu import CpuModel
from inlay.graph.values import name_of, node_outputs

_REPLACES = "probe/replaces"


def _attach_probe(graph: ir.Graph, value: ir.Value, replaces: ir.Value) -> None:
    """Make the tensor an output. Its readers get a new input in its place, or its sum with that, as `replaces` says."""
    producer = value.producer()
    assert producer is not None
    readers = list(value.uses())
    given = ir.val(f"probe/{name_of(value)}", ir.DataType.FLOAT)
    disturbed = ir.Value(name=f"{given.name}/added")
    chosen = ir.Value(name=f"{given.name}/read")
    add = ir.node("Add", [value, given], outputs=[disturbed])
    where = ir.node("Where", [replaces, given, disturbed], outputs=[chosen])

    graph.insert_after(producer, [add, where])
    graph.inputs.append(given)
    if not value.is_graph_output():
        graph.outputs.append(value)
    for reader, index in readers:
        reader.replace_input_with(index, chosen)


class Probe:
    """Shows a model's inner tensors: a run returns the probed ones as they are made. It takes `model` over."""

    def __init__(self, model: ir.Model, names: Collection[str]) -> None:
        graph = model.graph
        self._names = names
        replaces = ir.val(_REPLACES, ir.DataType.BOOL, [])
        graph.inputs.append(replaces)
        for value in node_outputs(graph):
            if value.name in names:
                _attach_probe(graph, value, replaces)
        self._model = CpuModel(model)

    def with_noise(self, inputs: Mapping[str, Array], noise: Mapping[str, Array]) -> dict[str, Array]:
        """Readers of a tensor get it with the noise added."""
        given = {f"probe/{name}": noise.get(name, np.zeros((), np.float32)) for name in self._names}
        return self._model.run({**inputs, **given, _REPLACES: np.array(False)})

    def stepwise(self, inputs: Mapping[str, Array], tensors: Mapping[str, Array]) -> dict[str, Array]:
        """Readers get `tensors` in place of the model's own, so each result holds one step's work alone."""
        given = {f"probe/{name}": tensors[name] for name in self._names}
        return self._model.run({**inputs, **given, _REPLACES: np.array(True)})
