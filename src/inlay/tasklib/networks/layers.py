"""Find the layers where the error enters, by reading every tensor of the bundle's graphs beside the float model's."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from inlay.backends.registry import chip_of, toolchain_for
from inlay.bundle.folder import Bundle
from inlay.component import Component
from inlay.graph.arrays import Array
from inlay.graph.closeness import sqnr_db
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import MULTIPLIES, multiply_adds
from inlay.graph.probe import Probe
from inlay.graph.ranges import Range
from inlay.graph.values import is_float, is_static, name_of, node_outputs, operands, origin, original_operators
from inlay.load.samples.dataset import Sample
from inlay.quantize.compare import Scorer, unmasked_values
from inlay.results import Place
from inlay.rewrite.masks import TAME_DEPTH
from inlay.rewrite.opset import upgrade_opset
from inlay.task_results import LayerScore

# Each layer's effect on the outputs takes a run of the float model. A large model gets that for its noisiest only.
_LEAST_TRACED = 24
_MOST_TRACED = 256
_MULTIPLY_ADDS = 2e11
_HARMLESS_DB = 70


def score_layers(bundle: Bundle, source: Component, sample: Sample, place: Place) -> list[LayerScore]:
    """Score each layer of one component.

    A rewrite keeps a tensor's name only where it keeps its value, so tensors of equal names are compared.
    """
    assert source.reference is not None
    if source.fixed:
        # With a fixed input, the layers may lie in a branch, which only the normalized model has unpacked.
        reference = source.model
    else:
        reference = source.reference.model
    producers = _producers_of_floats(reference.graph, source.model.graph)
    ours, limits, spans = toolchain_for(chip_of(bundle)).probe(bundle, source, set(producers), sample, place)
    if not ours:
        return []
    runnable, complete = source.runnable(reference)
    computed = {value.name for value in node_outputs(runnable.graph)}
    names = [name for name in producers if name in ours and name in computed]
    if not names:
        return []

    # `exact` has the float model's own tensors. `stepwise` has what each float layer makes of the bundle's inputs to
    # that layer, so the bundle's difference from it is that one layer's error.
    sample = complete(sample)
    probe = Probe(_with_where(runnable), set(names))
    exact = probe.with_noise(sample, {})
    ours = {name: ours[name].reshape(exact[name].shape) for name in names}
    stepwise = probe.stepwise(sample, ours)

    operators = original_operators(reference.graph)
    errors: dict[str, Array] = {}
    layers: dict[str, LayerScore] = {}
    for name in names:
        low, high = limits[name]
        our_tensor = ours[name].clip(low, high)
        exact_tensor = exact[name].clip(low, high)
        stepwise_tensor = stepwise[name].clip(low, high)
        # The clipped tensor takes the other's place, so that memory does not hold both.
        ours[name] = our_tensor

        # An attention mask is meant to differ, so what it masks is left out.
        is_open = np.abs(exact[name]) < TAME_DEPTH / 2
        difference = our_tensor - np.where(is_open, stepwise_tensor, 0)
        errors[name] = np.where(is_open, difference, np.float32(0))
        counted = is_open & unmasked_values(sample, is_open.shape)
        total_db = sqnr_db(our_tensor[counted], exact_tensor[counted])
        own_db = sqnr_db(our_tensor[counted], stepwise_tensor[counted])

        blamed = origin(_weighted_node(producers[name], ours))
        score = LayerScore(blamed, operators[blamed], source.name, len(layers), total_db, own_db, None)
        if name in spans and _is_mostly_clipping(our_tensor[counted], stepwise_tensor[counted], spans[name]):
            score = replace(score, cause="clipping")
        layers[name] = score

    # The results of opaque nodes are given, so no noise would pass through them to the outputs.
    if opaque_results(reference.graph):
        return list(layers.values())

    outputs = [tensor.name for tensor in bundle.manifest.components[source.name].outputs]
    for name in _most_suspect(layers)[: _affordable_runs(source.model.graph)]:
        disturbed = probe.with_noise(sample, {name: errors[name]})
        disturbed[name] = exact[name] + errors[name]
        if not all(np.isfinite(disturbed[output]).all() for output in outputs if np.isfinite(exact[output]).all()):
            # Alone, an error can take a root's operand below 0, which in the bundle it never is.
            continue
        # The outputs are scored as the verdict scores them.
        scores = Scorer(source, outputs).add_all([sample], [disturbed], [exact]).scores()
        layers[name] = replace(layers[name], output_db=min(output.sqnr_db for output in scores))
    return list(layers.values())


def _producers_of_floats(reference: ir.Graph, normalized: ir.Graph) -> dict[str, ir.Node]:
    """The reference's node for each tensor that is a float of a fixed shape in the normalized graph."""
    floats = set()
    for value in node_outputs(normalized):
        if value.name and is_float(value) and is_static(value):
            floats.add(value.name)
    producers = {}
    for node in reference:
        for value in node.outputs:
            if value.name in floats:
                producers[name_of(value)] = node
    return producers


def _affordable_runs(graph: ir.Graph) -> int:
    work = sum(multiply_adds(node) for node in graph)
    runs = int(_MULTIPLY_ADDS / max(work, 1))
    return min(max(runs, _LEAST_TRACED), _MOST_TRACED)


def _is_mostly_clipping(ours: Array, exact: Array, span: Range) -> bool:
    """Whether the part of the values that lies beyond the span makes up over half of the error."""
    beyond = exact - exact.clip(span.low, span.high)
    clipping_error = np.square(beyond, dtype=np.float64).sum()
    whole_error = np.square(ours - exact, dtype=np.float64).sum()
    return bool(clipping_error > whole_error / 2)


def _weighted_node(last: ir.Node, probed: Collection[str]) -> ir.Node:
    """The node to blame where several were fused: the one that has the weights, not a bias or Relu after it."""
    node = last
    while node.op_type not in MULTIPLIES:
        earlier = _fused_producer(node, probed)
        if earlier is None:
            return last
        node = earlier
    return node


def _fused_producer(node: ir.Node, probed: Collection[str]) -> ir.Node | None:
    """The node that makes the first operand which the bundle does not have as a tensor of its own."""
    for value in operands(node):
        producer = value.producer()
        if value.name not in probed and producer is not None and producer.op_type != "Constant":
            return producer
    return None


def _most_suspect(layers: Mapping[str, LayerScore]) -> list[str]:
    """The noisiest layer of each operator, then the next of each, and so on: equal noise can do unequal harm."""
    seen: Counter[str] = Counter()
    ranks = {}
    for name in sorted(layers, key=lambda name: layers[name].own_db):
        layer = layers[name]
        ranks[name] = seen[layer.op]
        if layer.own_db > _HARMLESS_DB:
            # The harmless layers go after all the others.
            ranks[name] += len(layers)
        seen[layer.op] += 1
    return sorted(ranks, key=lambda name: ranks[name])


def _with_where(reference: ir.Model) -> ir.Model:
    """A copy of the model that may use Where, which the probe needs and which came with opset 9."""
    model = reference.clone()
    if model.opset_imports.get("", 9) < 9:
        return upgrade_opset(model)
    return model
