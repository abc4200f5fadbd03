"""Find the layers where the error enters, by reading every tensor of the bundle's graphs beside the float model's."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay.backends.onnx_session import OnnxSession, open_on_cpu
from inlay.backends.qnn.execute import open_on_emulator
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import NetworkGraph
from inlay.errors import explain_os_errors
from inlay.graph.closeness import Closeness, decibels
from inlay.graph.cpu import CpuModel
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_float, name_of, reads, results
from inlay.load.samples import Sample
from inlay.pipeline.network.variants import Variant
from inlay.results import LayerScore, Place
from inlay.rewrite.masks import TAME_DEPTH


def score_layers(
    bundle: Bundle, graph: NetworkGraph, variant: Variant, samples: Sequence[Sample], place: Place
) -> list[LayerScore]:
    """A rewrite keeps a tensor's name only where it keeps its value, so equal names are compared."""
    floats = {name_of(value) for node in variant.model.graph for value in results(node) if is_float(value)}
    reference = variant.reference.clone()
    wanted = floats & {name_of(value) for node in reference.graph for value in node.outputs}
    stages, held = [], set()
    for stage in graph.stages:
        is_emulated = place == "emulator" and not isinstance(stage, str)
        model = ir.load(bundle.folder / (stage if isinstance(stage, str) else stage.portable))
        held |= _expose(model, wanted)
        stages.append(_opened(model, bundle, is_emulated=is_emulated))
    _expose(reference, held)
    runner, scores = CpuModel(reference), {name: Closeness() for name in held}
    for sample in samples:
        expected, tensors = runner.run(sample), dict(sample)
        for session in stages:
            tensors |= session.run(fed_as(session.input_shapes, tensors))
        for name, score in scores.items():
            ours, theirs = tensors[name].ravel(), expected[name].ravel()
            if ours.size == theirs.size:
                is_open = np.abs(theirs) < TAME_DEPTH / 2  # A mask is meant to differ.
                score.add(*((ours[is_open], theirs[is_open]) if is_open.any() else (ours[:0], theirs[:0])))
    return _by_layer(variant.reference.graph, scores, graph.name)


def _expose(model: ir.Model, names: set[str]) -> set[str]:
    found = [value for node in model.graph for value in node.outputs if value.name in names]
    model.graph.outputs.extend([value for value in found if not value.is_graph_output()])
    return set(map(name_of, found))


def _opened(model: ir.Model, bundle: Bundle, *, is_emulated: bool) -> OnnxSession:
    with (
        explain_os_errors(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="inlay-", ignore_cleanup_errors=True) as scratch,
    ):
        path = Path(scratch, "layers.onnx")
        ir.save(model, path, external_data="layers.data")
        return open_on_emulator([path], bundle.manifest.target)[0] if is_emulated else open_on_cpu(path)


def _by_layer(graph: ir.Graph, scores: Mapping[str, Closeness], name: str) -> list[LayerScore]:
    """A layer's share is the noise in its result, less that in the noisiest tensor that it reads."""
    noise: dict[ir.Value, float] = {}
    layers: list[LayerScore] = []
    for node in graph:
        inherited = max((noise.get(value, 0.0) for value in reads(node)), default=0.0)
        for value in results(node):
            score = scores.get(name_of(value))
            noise[value] = score.noise / score.signal if score and score.signal else inherited
            if score and score.signal:
                added = round(-decibels(1, max(noise[value] - inherited, 0)), 2)
                layers.append(LayerScore(name_of(node), node.op_type, name, len(layers), score.sqnr_db, added))
    return layers
