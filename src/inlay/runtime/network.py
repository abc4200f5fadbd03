"""Run an ONNX model's bundle: pick the graph that fits, and pass tensors from stage to stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from inlay.backends.onnx_session import OnnxSession
from inlay.bundle.manifest import NetworkGraph
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import fed_as, spelled


class LoadedNetwork:
    def __init__(self, graphs: Sequence[NetworkGraph], sessions: Mapping[str, OnnxSession]) -> None:
        self._graphs = graphs
        self._stages = {
            graph.name: [sessions[stage if isinstance(stage, str) else stage.portable] for stage in graph.stages]
            for graph in graphs
        }
        self._by_shapes: dict[frozenset[tuple[str, object]], list[NetworkGraph]] = {}
        for graph in graphs:
            self._by_shapes.setdefault(frozenset((spec.name, spec.shape) for spec in graph.inputs), []).append(graph)

    def run(self, inputs: Mapping[str, ArrayLike], name: str | None = None) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            example = ", ".join(f'"{spec.name}": array' for spec in self._graphs[0].inputs)
            raise InputError("the inputs have no names.", f"pass them as {{{example}}}")
        arrays = {key: np.asarray(value) for key, value in inputs.items()}
        graph = self._choose(arrays, name)
        tensors = {spec.name: spec.converted(arrays[spec.name], "the inputs") for spec in graph.inputs}
        for stage in self._stages[graph.name]:
            tensors |= stage.run(fed_as(stage.input_shapes, tensors))
        return {spec.name: spec.shaped(tensors[spec.name]) for spec in graph.outputs}

    def _choose(self, arrays: Mapping[str, Array], name: str | None) -> NetworkGraph:
        fitting = self._by_shapes.get(frozenset((key, array.shape) for key, array in arrays.items()), [])
        fitting = [graph for graph in fitting if name in (None, graph.name)]
        if len(fitting) == 1:
            return fitting[0]
        refuse_several(fitting)
        given = ", ".join(f'"{key}" {spelled(array.shape)}' for key, array in arrays.items()) or "none"
        taken = "; or ".join(", ".join(map(str, graph.inputs)) for graph in graphs_named(self._graphs, name))
        raise InputError(
            f"the inputs are {given}, and the bundle takes {taken}.",
            "give exactly those, or build again with a --shape that fits",
        )


def graphs_named(graphs: Sequence[NetworkGraph], name: str | None) -> list[NetworkGraph]:
    """All of them, if there is no name."""
    if found := [graph for graph in graphs if name in (None, graph.name)]:
        return found
    raise InputError(f'the bundle has no graph "{name}".', f"use one of {', '.join(graph.name for graph in graphs)}")


def refuse_several(fitting: Sequence[NetworkGraph]) -> None:
    if len(fitting) > 1:
        names = ", ".join(graph.name for graph in fitting)
        raise InputError(f"the inputs fit several graphs: {names}.", "name one with --graph, or with graph=")
