"""Round any graph's weights to 8 bits by what their layers read: with GPTQ, and with a correction of the bias.

The float weights stay as they are. The results are left in the graph, for the back end's scheme to use.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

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

_INTEGERS = "compensated_integers"  # in a weight's `meta`
_BIAS_SHIFT = "bias_shift"  # in a node's `meta`
# Columns make up for each other within blocks, so that the moments take less memory than the weights.
_BLOCK = 768
_ROWS = 4096  # of a layer's input, over all the samples
_DAMPING = 0.01
_AFFORDABLE = 1.5e11, range(8, 65)


def compensate(plans: Sequence[Plan]) -> None:
    """Layers that have equal weights pool what they read, so that the graphs of a bundle can still share them."""
    layers = {plan: _layers(plan) for plan in plans if plan.component.samples}
    if not any(layers.values()):
        return
    by_weight: dict[Hashable, _Statistics] = {}
    statistics = {
        node: by_weight.setdefault((content_digest(_matrix(node)), attribute(node, "group", 1)), _Statistics(node))
        for nodes in layers.values()
        for node in nodes
    }
    with progress.step("round the weights", len(by_weight)) as advance:
        for plan, nodes in layers.items():
            _observe(plan, {node: statistics[node] for node in nodes})
        for each in by_weight.values():
            each.round()
            advance(1)
    for node, each in statistics.items():
        weight = operand(node, 1)
        weight.meta[_INTEGERS] = each.integers.T if _is_by_columns(node) else each.integers.reshape(dims(weight))
        node.meta[_BIAS_SHIFT] = each.bias_shift


def compensated_weight(weight: ir.Value, nearest: QuantizedWeight) -> QuantizedWeight:
    """`nearest` with the compensated integers, in each channel that still has the scale that they were rounded for."""
    if (integers := weight.meta.get(_INTEGERS)) is None or nearest.axis is None:
        return nearest
    others = tuple(axis for axis in range(nearest.integers.ndim) if axis != nearest.axis)
    is_unscaled = np.abs(nearest.integers).max(axis=others, keepdims=True) == 127
    return replace(nearest, integers=np.where(is_unscaled, integers, nearest.integers))


def corrected_bias(node: ir.Node, bias: Floats) -> Floats:
    shift = node.meta.get(_BIAS_SHIFT)
    return bias if shift is None or bias.shape != shift.shape else bias + shift


class _Statistics:
    """Of the rows that one matrix of weights is multiplied with."""

    def __init__(self, node: ir.Node) -> None:
        self._matrix = _matrix(node)
        self._groups = attribute(node, "group", 1)
        self._count = 0
        self._sum = np.zeros(self._matrix.shape[1] * self._groups)
        columns = self._matrix.shape[1]
        edges = np.linspace(0, columns, -(-columns // _BLOCK) + 1).astype(int)
        # Each group of a grouped convolution reads other columns, and has too few to make up for each other.
        self._blocks = [slice(*pair) for pair in itertools.pairwise(edges)] if self._groups == 1 else []
        self._moments: list[Floats] = [np.zeros((), np.float32) for _ in self._blocks]

    def add(self, rows: Floats) -> None:
        self._count += len(rows)
        self._sum += rows.sum(axis=0)
        for index, block in enumerate(self._blocks):
            part = np.ascontiguousarray(rows[:, block])
            self._moments[index] = part.T @ part + self._moments[index]

    def round(self) -> None:
        nearest = round_weight(self._matrix, 0)
        mean = (self._sum / self._count).astype(np.float32)
        self.integers = nearest.integers
        for block in self._blocks:
            moments = self._moments.pop(0) / self._count
            # Few rows show correlations that are not there. The mean and each column's power are surer.
            doubt = len(moments) / (len(moments) + self._count)
            surer = np.outer(mean[block], mean[block])
            np.fill_diagonal(surer, moments.diagonal())
            blended = (1 - doubt) * moments + doubt * surer
            if np.isfinite(blended).all():
                gptq = Gptq(blended, _DAMPING)
                self.integers[:, block], _ = gptq.round(self._matrix[:, block], nearest.scale[:, None], -127, 127)
        errors = (self._matrix - self.integers * nearest.scale[:, None]).reshape(
            self._groups, -1, self._matrix.shape[1]
        )
        self.bias_shift = np.einsum("goi,gi->go", errors, mean.reshape(self._groups, -1)).ravel()


def _layers(plan: Plan) -> list[ir.Node]:
    def has_own_matrix(node: ir.Node) -> bool:
        weight = free_weight(node.inputs[1])
        is_matrix = weight is not None and (node.op_type == "Conv" or weight.ndim == 2)
        # A weight that is read in two ways would be rounded along two axes.
        is_read_alike = (
            len({(each.op_type, attribute(each, "transB", 0)) for each in operand(node, 1).consumers()}) == 1
        )
        return is_matrix and is_read_alike and operand(node).const_value is None and not attribute(node, "transA", 0)

    precisions = plan.precisions()
    products = (node for node in plan.graph if node.op_type in ("Conv", "Gemm", "MatMul"))
    return [node for node in products if precisions.get(name_of(node)) in ACTIVATION_BITS and has_own_matrix(node)]


def _observe(plan: Plan, statistics: Mapping[ir.Node, _Statistics]) -> None:
    assert plan.component.samples is not None
    if not statistics:
        return
    samples = plan.affordable_samples(plan.component.samples, *_AFFORDABLE)
    whole, complete = plan.component.runnable(plan.component.model)
    names = {operand(node).name for node in statistics}
    made = [value for node in whole.graph for value in node.outputs if value.name in names]
    needed = ancestors(made)
    nodes = [node for node in whole.graph if node in needed]
    model = CpuModel(extract(nodes, plan.component.name, made)) if made else None
    random = np.random.default_rng(0)
    for sample in samples:
        tensors = sample | (model.run(complete(sample)) if model else {})
        for node, each in statistics.items():
            x = tensors[name_of(operand(node))].reshape(dims(operand(node)))
            each.add(_rows(node, x, _ROWS // len(samples), random))


def _is_by_columns(node: ir.Node) -> bool:
    return node.op_type != "Conv" and not attribute(node, "transB", 0)


def _matrix(node: ir.Node) -> Floats:
    """The weights as [outputs, inputs]."""
    weight = weights(node.inputs[1])
    return weight.T if _is_by_columns(node) else weight.reshape(len(weight), -1)


def _rows(node: ir.Node, x: Floats, most: int, random: np.random.Generator) -> Floats:
    """Some of the rows that the node multiplies with its matrix. Those of a convolution are its input's patches."""
    if node.op_type != "Conv":
        rows = x.reshape(-1, x.shape[-1])
        return rows[random.permutation(len(rows))[:most]]
    axes = windows(node)
    padded = np.pad(x, [(0, 0), (0, 0), *((axis.before, axis.needed_after) for axis in axes)])
    patches = sliding_window_view(padded, [axis.span for axis in axes], tuple(range(2, x.ndim)))
    places = (len(x), *(axis.output for axis in axes))
    batch, *positions = np.unravel_index(random.permutation(math.prod(places))[:most], places)
    starts = (position * axis.stride for position, axis in zip(positions, axes, strict=True))
    taps = (slice(None, None, axis.dilation) for axis in axes)
    index: tuple[Any, ...] = (batch, slice(None), *starts, *taps)
    chosen: Floats = patches[index]
    return chosen.reshape(len(batch), -1)
