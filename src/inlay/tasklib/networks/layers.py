"""Find the layers where the error enters, by reading every tensor of the bundle's graphs beside the float model's."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.graph.arrays import Array
from inlay.graph.closeness import sqnr_db
from inlay.graph.encodings import Range
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import MULTIPLIES, multiply_adds
from inlay.graph.probe import Probe
from inlay.graph.values import is_float, is_static, name_of, operands, origin, original_operators, results
from inlay.load.samples.dataset import Sample
from inlay.program import Component
from inlay.quantize.compare import Scorer, unmasked_values
from inlay.results import LayerScore, Place
from inlay.rewrite.masks import TAME_DEPTH
from inlay.rewrite.opset import upgrade_opset

# Each layer's effect on the outputs takes a run of the float model. A large model gets that for its noisiest only.
_LEAST_TRACED = 24
_MOST_TRACED = 256
_MULTIPLY_ADDS = 2e11
_HARMLESS_DB = 70


def score_layers(bundle: Bundle, source: Component, sample: Sample, place: Place) -> list[LayerScore]:
    """Score each layer of one component. A rewrite keeps a tensor's name only where it keeps its value, so tensors
    of equal names are compared."""
    assert source.reference is not None
    # With a fixed input, the layers may lie in a branch, which only the normalized model has unpacked.
    reference = source.model if source.fixed else source.reference.model
    floats = {name_of(v) for node in source.model.graph for v in results(node) if is_float(v) and is_static(v)}
    makers = {name_of(v): node for node in reference.graph for v in node.outputs if v.name in floats}
    ours, limits, spans = toolchain_for(chip_of(bundle)).probe(bundle, source, set(makers), sample, place)
    if not ours:
        return []
    runnable, complete = source.runnable(reference)
    computed = {value.name for node in runnable.graph for value in node.outputs}
    if not (names := [name for name in makers if name in ours and name in computed]):
        return []
    sample = complete(sample)
    probe = Probe(_with_where(runnable), set(names))
    exact = probe.with_noise(sample, {})
    ours = {name: ours[name].reshape(exact[name].shape) for name in names}
    alone = probe.stepwise(sample, ours)
    operators = original_operators(reference.graph)
    errors = dict[str, Array]()
    layers = dict[str, LayerScore]()
    for name in names:
        ours[name], whole, step = (each[name].clip(*limits[name]) for each in (ours, exact, alone))
        is_open = np.abs(exact[name]) < TAME_DEPTH / 2  # A mask is meant to differ.
        errors[name] = np.where(is_open, ours[name] - np.where(is_open, step, 0), np.float32(0))
        counted = is_open & unmasked_values(sample, is_open.shape)
        total, own = (sqnr_db(ours[name][counted], each[counted]) for each in (whole, step))
        node = _weighted_node(makers[name], ours)
        layers[name] = LayerScore(origin(node), operators[origin(node)], source.name, len(layers), total, own, None)
        if name in spans and _is_mostly_clipping(ours[name][counted], step[counted], spans[name]):
            layers[name] = replace(layers[name], cause="clipping")
    if opaque_results(reference.graph):  # Their results are given, so no noise would pass through them.
        return list(layers.values())
    outputs = [tensor.name for tensor in bundle.manifest.components[source.name].outputs]
    affordable = int(_MULTIPLY_ADDS / max(sum(map(multiply_adds, source.model.graph)), 1))
    for name in _most_suspect(layers)[: min(max(affordable, _LEAST_TRACED), _MOST_TRACED)]:
        disturbed = probe.with_noise(sample, {name: errors[name]})
        disturbed[name] = exact[name] + errors[name]
        scores = Scorer(source, outputs).add_all([sample], [disturbed], [exact]).scores()  # as the verdict counts
        layers[name] = replace(layers[name], output_db=min(score.sqnr_db for score in scores))
    return list(layers.values())


def _is_mostly_clipping(ours: Array, exact: Array, span: Range) -> bool:
    """Whether the part of the values that lies beyond the span makes up over half of the error."""
    beyond = exact - exact.clip(*span)
    return bool(np.square(beyond, dtype=np.float64).sum() > np.square(ours - exact, dtype=np.float64).sum() / 2)


def _weighted_node(last: ir.Node, probed: Collection[str]) -> ir.Node:
    """The node to blame where several were fused: the one that has the weights, not a bias or Relu after it."""
    node: ir.Node | None = last
    while node and node.op_type not in MULTIPLIES:
        makers = (value.producer() for value in operands(node) if value.name not in probed)
        node = next((maker for maker in makers if maker and maker.op_type != "Constant"), None)
    return node or last


def _most_suspect(layers: Mapping[str, LayerScore]) -> list[str]:
    """The noisiest layer of each operator, then the next of each, and so on: equal noise can do unequal harm."""
    seen: Counter[str] = Counter()
    ranks = {}
    for name in sorted(layers, key=lambda name: layers[name].own_db):
        ranks[name] = seen[layers[name].op] + (len(layers) if layers[name].own_db > _HARMLESS_DB else 0)
        seen[layers[name].op] += 1
    return sorted(ranks, key=ranks.__getitem__)


def _with_where(reference: ir.Model) -> ir.Model:
    """A copy of the model that may use Where, which the probe needs and which came with opset 9."""
    model = reference.clone()
    return upgrade_opset(model) if model.opset_imports.get("", 9) < 9 else model
