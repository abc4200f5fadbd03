"""Round any graph's weights to 8 bits by what their layers read: with GPTQ, and with a correction of the bias.

The float weights stay as they are. The results are left in the graph, for the back end's scheme to use.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import threadpool_limits

from inlay import progress
from inlay.graph.arrays import Floats
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import ancestors, extract
from inlay.graph.operators import windows
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import content_digest
from inlay.graph.values import attribute, dims, name_of, operand, weights
from inlay.place.plan import Plan
from inlay.quantize.encodings import ACTIVATION_BITS
from inlay.quantize.gptq import Gptq
from inlay.quantize.rounding import round_weight
from inlay.rewrite.patterns import free_weight

# The results are kept under these keys, in a weight's `meta` and in a node's.
_INTEGERS = "compensated_integers"
_BIAS_SHIFT = "bias_shift"
# Columns make up for each other within blocks, so that the moments take less memory than the weights.
_BLOCK = 768
# So many rows of a layer's input are observed, over all the samples.
_ROWS = 4096
_DAMPING = 0.01
# The graph runs on as many samples as these multiply-adds allow, within these counts.
_MULTIPLY_ADDS = 1.5e11
_SAMPLE_COUNTS = range(8, 65)


def compensate(plans: Sequence[Plan]) -> None:
    """Layers that have equal weights pool what they read, so that the graphs of a bundle can still share them."""
    layers = {plan: _layers(plan) for plan in plans if plan.component.samples}
    if not any(layers.values()):
        return

    by_weight: dict[Hashable, _Statistics] = {}
    by_node: dict[ir.Node, _Statistics] = {}
    for nodes in layers.values():
        for node in nodes:
            key = (content_digest(_matrix(node)), attribute(node, "group", 1))
            if key not in by_weight:
                by_weight[key] = _Statistics(node)
            by_node[node] = by_weight[key]

    # BLAS sums in an order that depends on its number of threads. One last bit can flip a code, and GPTQ hands that on
    # to the later columns, so with more threads the weights would depend on the machine's cores.
    with progress.step("round the weights", len(by_weight)) as advance, threadpool_limits(1, user_api="blas"):
        for plan, nodes in layers.items():
            _observe(plan, {node: by_node[node] for node in nodes})
        for statistics in by_weight.values():
            statistics.round()
            advance(1)

    for node, statistics in by_node.items():
        weight = operand(node, 1)
        if _is_by_columns(node):
            weight.meta[_INTEGERS] = statistics.integers.T
        else:
            weight.meta[_INTEGERS] = statistics.integers.reshape(dims(weight))
        node.meta[_BIAS_SHIFT] = statistics.bias_shift


def compensated_weight(weight: ir.Value, nearest: QuantizedWeight) -> QuantizedWeight:
    """`nearest` with the compensated integers, in each channel that still has the scale that they were rounded for."""
    integers = weight.meta.get(_INTEGERS)
    if integers is None or nearest.axis is None:
        return nearest
    others = tuple(axis for axis in range(nearest.integers.ndim) if axis != nearest.axis)
    is_unscaled = np.abs(nearest.integers).max(axis=others, keepdims=True) == 127
    return replace(nearest, integers=np.where(is_unscaled, integers, nearest.integers))


def corrected_bias(node: ir.Node, bias: Floats) -> Floats:
    shift = node.meta.get(_BIAS_SHIFT)
    if shift is None or bias.shape != shift.shape:
        return bias
    corrected: Floats = bias + shift
    return corrected


class _Statistics:
    """The mean and the second moments of the rows that one matrix of weights is multiplied with."""

    def __init__(self, node: ir.Node) -> None:
        self._matrix = _matrix(node)
        self._groups = attribute(node, "group", 1)
        self._count = 0
        columns = self._matrix.shape[1]
        self._sum = np.zeros(columns * self._groups)
        self._blocks: list[slice] = []
        self._moments: list[Floats] = []
        # Each group of a grouped convolution reads other columns, and has too few to make up for each other.
        if self._groups == 1:
            block_count = math.ceil(columns / _BLOCK)
            edges = np.linspace(0, columns, block_count + 1).astype(int)
            for start, end in itertools.pairwise(edges):
                self._blocks.append(slice(start, end))
                self._moments.append(np.zeros((), np.float32))

    def add(self, rows: Floats) -> None:
        self._count += len(rows)
        self._sum += rows.sum(axis=0)
        for index, block in enumerate(self._blocks):
            part = np.ascontiguousarray(rows[:, block])
            self._moments[index] = part.T @ part + self._moments[index]

    def round(self) -> None:
        """Set `integers` and `bias_shift`. The moments are freed block by block."""
        nearest = round_weight(self._matrix, 0)
        scales = nearest.scale[:, None]
        mean = (self._sum / self._count).astype(np.float32)
        self.integers = nearest.integers
        for block in self._blocks:
            moments = self._moments.pop(0) / self._count
            # Few rows show correlations that are not there. The mean and each column's power are surer.
            prior = np.outer(mean[block], mean[block])
            np.fill_diagonal(prior, moments.diagonal())
            shrinkage = len(moments) / (len(moments) + self._count)
            shrunk = (1 - shrinkage) * moments + shrinkage * prior
            if np.isfinite(shrunk).all():
                codes, _ = Gptq(shrunk, _DAMPING).round(self._matrix[:, block], scales, -127, 127)
                self.integers[:, block] = codes

        errors = self._matrix - self.integers * scales
        errors_by_group = errors.reshape(self._groups, -1, self._matrix.shape[1])
        mean_by_group = mean.reshape(self._groups, -1)
        self.bias_shift = np.einsum("goi,gi->go", errors_by_group, mean_by_group).ravel()


def _layers(plan: Plan) -> list[ir.Node]:
    """The products that run in integers, and whose weights can be compensated."""
    precisions = plan.precisions()
    layers = []
    for node in plan.graph:
        is_product = node.op_type in ("Conv", "Gemm", "MatMul")
        if is_product and precisions.get(name_of(node)) in ACTIVATION_BITS and _has_own_matrix(node):
            layers.append(node)
    return layers


def _has_own_matrix(node: ir.Node) -> bool:
    weight = free_weight(node.inputs[1])
    if weight is None or (node.op_type != "Conv" and weight.ndim != 2):
        return False
    if operand(node).const_value is not None or attribute(node, "transA", 0):
        return False
    # A weight that is read in two ways would be rounded along two axes.
    readings = {(reader.op_type, attribute(reader, "transB", 0)) for reader in operand(node, 1).consumers()}
    return len(readings) == 1


def _observe(plan: Plan, by_node: Mapping[ir.Node, _Statistics]) -> None:
    """Run the float graph, and add what each of these nodes reads to its statistics."""
    assert plan.component.samples is not None
    if not by_node:
        return
    samples = plan.affordable_samples(plan.component.samples, _MULTIPLY_ADDS, _SAMPLE_COUNTS)
    whole, complete = plan.component.runnable(plan.component.model)
    model = _model_computing(whole.graph, {name_of(operand(node)) for node in by_node}, plan.component.name)
    random = np.random.default_rng(0)
    for sample in samples:
        tensors = dict(sample)
        if model:
            tensors.update(model.run(complete(sample)))
        for node, statistics in by_node.items():
            x = tensors[name_of(operand(node))].reshape(dims(operand(node)))
            statistics.add(_rows(node, x, _ROWS // len(samples), random))


def _model_computing(graph: ir.Graph, tensor_names: Collection[str], name: str) -> CpuModel | None:
    """The part of the graph that computes these tensors, or None if they are all inputs."""
    outputs = []
    for node in graph:
        for value in node.outputs:
            if value.name in tensor_names:
                outputs.append(value)
    if not outputs:
        return None
    needed = ancestors(outputs)
    nodes = [node for node in graph if node in needed]
    return CpuModel(extract(nodes, name, outputs))


def _is_by_columns(node: ir.Node) -> bool:
    return node.op_type != "Conv" and not attribute(node, "transB", 0)


def _matrix(node: ir.Node) -> Floats:
    """The weights as [outputs, inputs]."""
    weight = weights(node.inputs[1])
    if _is_by_columns(node):
        return weight.T
    return weight.reshape(len(weight), -1)


def _rows(node: ir.Node, x: Floats, most: int, random: np.random.Generator) -> Floats:
    """Some of the rows that the node multiplies with its matrix. Those of a convolution are its input's patches."""
    if node.op_type != "Conv":
        rows = x.reshape(-1, x.shape[-1])
        return rows[random.permutation(len(rows))[:most]]
    axes = windows(node)
    padding = [(0, 0), (0, 0)]
    spans = []
    patch_counts = [len(x)]
    for axis in axes:
        padding.append((axis.before, axis.needed_after))
        spans.append(axis.span)
        patch_counts.append(axis.output)
    patches = sliding_window_view(np.pad(x, padding), spans, tuple(range(2, x.ndim)))

    drawn = random.permutation(math.prod(patch_counts))[:most]
    batch, *positions = np.unravel_index(drawn, patch_counts)
    starts = []
    taps = []
    for position, axis in zip(positions, axes, strict=True):
        starts.append(position * axis.stride)
        taps.append(slice(None, None, axis.dilation))
    index: tuple[Any, ...] = (batch, slice(None), *starts, *taps)
    chosen: Floats = patches[index]
    return chosen.reshape(len(batch), -1)
