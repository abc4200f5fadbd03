"""Run arrays through the component whose inputs they fit."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from inlay.backends.loader import LoadedComponent
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import refuse_another_value, spelled
from inlay.tasklib.networks.inputs import InputGuard
from inlay.tasklib.task import Runner, Task


class TensorRunner(Runner):
    def __init__(self, task: Task, components: Sequence[LoadedComponent]) -> None:
        super().__init__(task)
        self._components = {component.name: component for component in components}
        self._guards = {component.name: InputGuard(component) for component in components}
        self._fixed = {name: value for component in components for name, value in component.stored.fixed.items()}
        self._by_shapes: dict[frozenset[tuple[str, object]], list[LoadedComponent]] = {}
        for component in components:
            shapes = frozenset((spec.name, spec.shape) for spec in component.inputs)
            self._by_shapes.setdefault(shapes, []).append(component)

    def prepare_run(self, inputs: Mapping[str, ArrayLike], graph: str | None) -> Callable[[], dict[str, Array]]:
        try:
            arrays = {key: np.asarray(value) for key, value in inputs.items()}
        except (AttributeError, TypeError, ValueError):
            example = ", ".join(f'"{spec.name}": array' for spec in next(iter(self._components.values())).inputs)
            raise InputError("the inputs are not arrays by name.", f"pass them as {{{example}}}") from None
        for name, value in self._fixed.items():
            if name in arrays:
                refuse_another_value(name, value, arrays.pop(name), "the inputs")
        fitting = self._by_shapes.get(frozenset([(key, array.shape) for key, array in arrays.items()]), [])
        if graph is not None:
            fitting = [each for each in fitting if each.name == graph]
        if len(fitting) != 1:
            refuse_several([each.name for each in fitting])
            raise self._misfit(arrays, graph)
        for spec in fitting[0].inputs:
            arrays[spec.name] = spec.converted(arrays[spec.name], "the inputs")
            self._guards[fitting[0].name].check(spec.name, arrays[spec.name])
        return functools.partial(fitting[0].run, arrays)

    def clipping(self) -> list[str]:
        return [sentence for guard in self._guards.values() for sentence in guard.watch.sentences()]

    def _misfit(self, arrays: Mapping[str, Array], graph: str | None) -> InputError:
        given = ", ".join(f'"{key}" {spelled(array.shape)}' for key, array in arrays.items()) or "none"
        names = graphs_named(self._components, graph)
        taken = "; or ".join(", ".join(map(str, self._components[name].inputs)) for name in names)
        return InputError(
            f"the inputs are {given}, and the bundle takes {taken}.",
            "give exactly those, or build again with a --shape that fits",
        )


def graphs_named(graphs: Collection[str], name: str | None) -> list[str]:
    """The one graph of this name, or all of them if there is no name."""
    if found := [graph for graph in graphs if name in (None, graph)]:
        return found
    raise InputError(f'the bundle has no graph "{name}".', f"use one of {', '.join(graphs)}")


def refuse_several(fitting: Collection[str]) -> None:
    if len(fitting) > 1:
        raise InputError(
            f"the inputs fit several graphs: {', '.join(fitting)}.", "name one with --graph, or with graph="
        )
