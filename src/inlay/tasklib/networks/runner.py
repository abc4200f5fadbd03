"""Run arrays through the component whose inputs they fit."""

import functools
from collections.abc import Callable, Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from inlay.backends.loader import Loaded, LoadedComponent
from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import refuse_another_value, spelled
from inlay.tasklib.networks.inputs import InputGuard
from inlay.tasklib.task import Runner, SessionScope, Task
from inlay.tasklib.verbs import RunsArrays


class TensorRunner(Runner, RunsArrays):
    def __init__(self, task: Task, bundle: Bundle, loaded: Loaded, scope: SessionScope) -> None:
        self._components = loaded.components
        self._guards: dict[str, InputGuard] = {}
        self._fixed: dict[str, list[float]] = {}
        self._by_shapes: dict[frozenset[tuple[str, object]], list[LoadedComponent]] = {}
        for name, component in loaded.components.items():
            self._guards[name] = InputGuard(component)
            self._fixed.update(component.stored.fixed)
            by_tensors = frozenset((spec.name, spec.shape) for spec in component.inputs)
            by_signature = frozenset((spec.public_name, spec.shape) for spec in component.inputs)
            for shapes in {by_tensors, by_signature}:
                self._by_shapes.setdefault(shapes, []).append(component)

    def prepare_run(self, inputs: Mapping[str, ArrayLike], graph: str | None) -> Callable[[], dict[str, Array]]:
        """The outputs have the names of a TFLite file's signature, unless the inputs had those of its tensors."""
        arrays = self._free_arrays(inputs)
        component = self._component_for(arrays, graph)
        if not all(spec.public_name in arrays for spec in component.inputs):
            return self._prepared(component, arrays)
        run = self._prepared(component, {spec.name: arrays[spec.public_name] for spec in component.inputs})
        names = {spec.name: spec.public_name for spec in component.outputs}
        return lambda: {names.get(name, name): array for name, array in run().items()}

    def prepare_by_tensors(self, inputs: Mapping[str, ArrayLike], graph: str | None) -> Callable[[], dict[str, Array]]:
        arrays = self._free_arrays(inputs)
        return self._prepared(self._component_for(arrays, graph), arrays)

    def _free_arrays(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        arrays = self._as_arrays(inputs)
        for name, value in self._fixed.items():
            if name in arrays:
                refuse_another_value(name, value, arrays.pop(name), "the inputs")
        return arrays

    def _prepared(self, component: LoadedComponent, arrays: dict[str, Array]) -> Callable[[], dict[str, Array]]:
        guard = self._guards[component.name]
        for spec in component.inputs:
            arrays[spec.name] = spec.converted(arrays[spec.name], "the inputs")
            guard.check(spec.name, arrays[spec.name])
        return functools.partial(component.run, arrays)

    def clipping(self) -> list[str]:
        sentences = []
        for guard in self._guards.values():
            sentences += guard.watch.sentences()
        return sentences

    def _as_arrays(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        try:
            return {name: np.asarray(value) for name, value in inputs.items()}
        except (AttributeError, TypeError, ValueError):
            first_component = next(iter(self._components.values()))
            example = ", ".join(f'"{spec.public_name}": array' for spec in first_component.inputs)
            raise InputError("the inputs are not arrays by name.", f"pass them as {{{example}}}") from None

    def _component_for(self, arrays: Mapping[str, Array], graph: str | None) -> LoadedComponent:
        shapes = frozenset([(name, array.shape) for name, array in arrays.items()])
        fitting = self._by_shapes.get(shapes, [])
        if graph is not None:
            fitting = [component for component in fitting if component.name == graph]
        if len(fitting) == 1:
            return fitting[0]

        refuse_several([component.name for component in fitting])
        given = ", ".join(f'"{name}" {spelled(array.shape)}' for name, array in arrays.items())
        taken = []
        for name in graphs_named(self._components, graph):
            taken.append(", ".join(map(str, self._components[name].inputs)))
        raise InputError(
            f"the inputs are {given or 'none'}, and the bundle takes {'; or '.join(taken)}.",
            "give exactly those, or build again with a --shape that fits",
        )


def graphs_named(graphs: Collection[str], name: str | None) -> list[str]:
    """The one graph of this name, or all of them if there is no name."""
    if name is None:
        return list(graphs)
    if name not in graphs:
        raise InputError(f'the bundle has no graph "{name}".', f"use one of {', '.join(graphs)}")
    return [name]


def refuse_several(fitting: Collection[str]) -> None:
    if len(fitting) > 1:
        raise InputError(
            f"the inputs fit several graphs: {', '.join(fitting)}.", "name one with --graph, or with graph="
        )
