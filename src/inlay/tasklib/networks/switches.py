"""Fix an input that only chooses a branch, where every sample gives it the same value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from inlay.load.media.preprocessing import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.arrays import MisfitError
from inlay.load.samples.dataset import Sample, open_samples
from inlay.rewrite.fixed_inputs import fix_inputs, fixed_arrays, parse_values, switches
from inlay.rewrite.shapes import fix_shapes, parse_shapes
from inlay.tasklib.networks.components import input_names, spec_of


def fix_switches(originals: Sequence[ir.Model], recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe with those inputs set, and warnings that say so, or that say how to set the others."""
    settings = list(recipe.set)
    warnings = []
    for name, values in _values_of_free_switches(originals, recipe).items():
        if len(values) == 1:
            (value,) = values
            settings.append(f"{name}={value}")
            warnings.append(
                f'Every sample has "{name}" at {value}, which chooses a branch. The bundle has only that branch, '
                "and refuses another value."
            )
        else:
            warnings.append(
                f'Input "{name}" chooses a branch, so both stay on the CPU. With --set {name}=VALUE, one goes to the '
                "NPU."
            )
    return recipe.model_copy(update={"set": tuple(settings)}), warnings


def _values_of_free_switches(originals: Sequence[ir.Model], recipe: Recipe) -> dict[str, set[float]]:
    """For each switch that the recipe does not set, the values that the samples give it."""
    given = parse_values(recipe.set, input_names(originals))
    seen: dict[str, set[float]] = {}
    for model in originals:
        free = [name for name in switches(model.graph) if name not in given]
        if not free:
            continue
        for name in free:
            seen.setdefault(name, set())
        for sample in _samples(model, given, recipe):
            for name in free:
                seen[name].add(sample[name].item())
    return seen


def _samples(model: ir.Model, given: Mapping[str, Sequence[float]], recipe: Recipe) -> Iterator[Sample]:
    """The samples that fit the model at any of its shapes. Any others are explained when the build reads them."""
    if not recipe.calibration:
        return
    for shapes in parse_shapes(recipe.shape):
        graph = model.clone().graph
        fix_inputs(graph, fixed_arrays(graph, given, shapes))
        fix_shapes(graph, shapes)
        # If the switch is the only input, fixing it would leave nothing to run.
        if len(graph.inputs) < 2:
            return
        specs = [spec_of(value) for value in graph.inputs]
        for source in recipe.calibration:
            with contextlib.suppress(MisfitError):
                yield from open_samples(source, specs, Preprocessing(), given)
