"""Fix an input that only chooses a branch, where every sample gives it the same value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from inlay.graph.values import name_of
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.recipe import Recipe
from inlay.load.samples.arrays import MisfitError
from inlay.load.samples.dataset import Sample, open_samples
from inlay.rewrite.fixed_inputs import fix_inputs, fixed_arrays, parse_values, switches
from inlay.rewrite.shapes import fix_shapes, parse_shapes
from inlay.tasklib.networks.components import spec_of


def fix_switches(originals: Sequence[ir.Model], recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe with those inputs set, and warnings that say so, or that say how to set the others."""
    given = parse_values(recipe.set, dict.fromkeys(name_of(each) for model in originals for each in model.graph.inputs))
    seen: dict[str, set[float]] = {}
    for model in originals:
        if free := [name for name in switches(model.graph) if name not in given]:
            for name in free:
                seen.setdefault(name, set())
            for sample in _samples(model, given, recipe):
                for name in free:
                    seen[name].add(sample[name].item())
    settled = {name: min(values) for name, values in seen.items() if len(values) == 1}
    warnings = [
        f'Every sample has "{name}" at {settled[name]}, which chooses a branch. The bundle has only that branch, '
        "and refuses another value."
        if name in settled
        else f'Input "{name}" chooses a branch, so both stay on the CPU. With --set {name}=VALUE, one goes to the NPU.'
        for name in seen
    ]
    texts = (*recipe.set, *(f"{name}={value}" for name, value in settled.items()))
    return recipe.model_copy(update={"set": texts}), warnings


def _samples(model: ir.Model, given: Mapping[str, Sequence[float]], recipe: Recipe) -> Iterator[Sample]:
    """Those that fit the model at any of its shapes. Any others are explained when the build reads them."""
    for shapes in parse_shapes(recipe.shape) if recipe.calibration else ():
        graph = model.clone().graph
        fix_inputs(graph, fixed_arrays(graph, given, shapes))
        fix_shapes(graph, shapes)
        if len(graph.inputs) < 2:
            return
        for source in recipe.calibration:
            with contextlib.suppress(MisfitError):
                yield from open_samples(source, list(map(spec_of, graph.inputs)), Preprocessing(), given)
