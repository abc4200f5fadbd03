"""Run an ONNX model's bundle: pick the graph that fits, and pass tensors from stage to stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from inlay.backends.onnx_session import GraphSession
from inlay.bundle.manifest import NetworkGraph
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import fed_as, spelled


class LoadedGraph:
    def __init__(self, graph: NetworkGraph, stages: Sequence[GraphSession]) -> None:
        self.graph, self._stages = graph, stages
        self.dtypes = [(spec, np.dtype(spec.dtype)) for spec in graph.inputs]

    def run(self, tensors: dict[str, Array]) -> dict[str, Array]:
        for stage in self._stages:
            tensors |= stage.run(fed_as(stage.input_shapes, tensors))
        return {spec.name: spec.shaped(tensors[spec.name]) for spec in self.graph.outputs}


class LoadedNetwork:
    def __init__(self, graphs: Sequence[NetworkGraph], sessions: Mapping[str, GraphSession]) -> None:
        self._graphs = graphs
        self._by_shapes: dict[frozenset[tuple[str, object]], list[LoadedGraph]] = {}
        for graph in graphs:
            stages = [sessions[stage if isinstance(stage, str) else stage.portable] for stage in graph.stages]
            shapes = frozenset((spec.name, spec.shape) for spec in graph.inputs)
            self._by_shapes.setdefault(shapes, []).append(LoadedGraph(graph, stages))

    def accept(self, inputs: Mapping[str, ArrayLike], name: str | None) -> tuple[LoadedGraph, dict[str, Array]]:
        """The graph that fits, and the inputs in its types."""
        try:
            arrays = {key: np.asarray(value) for key, value in inputs.items()}
        except (AttributeError, TypeError, ValueError):
            example = ", ".join(f'"{spec.name}": array' for spec in self._graphs[0].inputs)
            raise InputError("the inputs are not arrays by name.", f"pass them as {{{example}}}") from None
        fitting = self._by_shapes.get(frozenset([(key, array.shape) for key, array in arrays.items()]), [])
        if name is not None:
            fitting = [each for each in fitting if each.graph.name == name]
        if len(fitting) != 1:
            refuse_several([each.graph for each in fitting])
            raise self._misfit(arrays, name)
        for spec, dtype in fitting[0].dtypes:
            if arrays[spec.name].dtype != dtype:
                arrays[spec.name] = spec.converted(arrays[spec.name], "the inputs")
        return fitting[0], arrays

    def run(self, inputs: Mapping[str, ArrayLike], name: str | None = None) -> dict[str, Array]:
        graph, tensors = self.accept(inputs, name)
        return graph.run(tensors)

    def _misfit(self, arrays: Mapping[str, Array], name: str | None) -> InputError:
        given = ", ".join(f'"{key}" {spelled(array.shape)}' for key, array in arrays.items()) or "none"
        taken = "; or ".join(", ".join(map(str, graph.inputs)) for graph in graphs_named(self._graphs, name))
        return InputError(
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
