"""Round any graph's weights to 8 bits by what their layers read: with GPTQ, and with a correction of the bias.

The float weights stay as they are. The results are left in the graph, for the back end's scheme to use.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from inlay import cache, progress, resources
from inlay.graph.arrays import Array, Floats
from inlay.graph.cpu import model_computing
from inlay.graph.quantized import QuantizedWeight
from inlay.graph.store import content_digest, graph_digest
from inlay.graph.values import attribute, dims, name_of, operand, weights
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.encodings import ACTIVATION_BITS
from inlay.quantize.gptq import Gptq
from inlay.quantize.input_statistics import InputStatistics, drawn_rows
from inlay.quantize.rounding import round_weight
from inlay.rewrite.patterns import free_weight

# The results are kept under these keys, in a weight's `meta` and in a node's.
_ROUNDED = "compensated_weight"
_BIAS_SHIFT = "bias_shift"
# So many rows of a layer's input are observed, over all the samples.
_ROWS = 4096
_DAMPING = 0.01
# The graph runs on as many samples as these multiply-adds allow, within these counts.
_MULTIPLY_ADDS = 1.5e11
_SAMPLE_COUNTS = range(8, 65)


@dataclass
class _Matrix:
    """A matrix of weights, with the layers of all the graphs that have it."""

    layers: list[tuple[Plan, ir.Node]] = field(default_factory=list)

    @property
    def node(self) -> ir.Node:
        return self.layers[0][1]

    @property
    def step(self) -> str:
        """Its name in the build cache, whose entry is for these very graphs."""
        names = [(plan.component.name, name_of(node)) for plan, node in self.layers]
        return hashlib.sha256(repr(names).encode()).hexdigest()[:24]

    @property
    def inputs(self) -> Hashable:
        """What its rows are drawn from. The patches of a convolution are its own."""
        sources = []
        for plan, node in self.layers:
            sources.append((plan, node if node.op_type == "Conv" else operand(node)))
        return tuple(sources)


class _Readers:
    """Matrices that read the same rows, as the query's, the key's and the value's do."""

    def __init__(self, matrices: Sequence[_Matrix]) -> None:
        self.matrices = matrices
        first = matrices[0].node
        self._groups = attribute(first, "group", 1)
        self._statistics = InputStatistics(_matrix(first).shape[1], self._groups)

    def observe(self, plan: Plan, tensors: Mapping[str, Array], most_rows: int, seed: int) -> None:
        for node in self.nodes_in(plan):
            x = tensors[name_of(operand(node))].reshape(dims(operand(node)))
            self._statistics.add(drawn_rows(node, x, most_rows, seed))

    def nodes_in(self, plan: Plan) -> list[ir.Node]:
        return [node for its_plan, node in self.matrices[0].layers if its_plan is plan]

    def round(self) -> list[dict[str, Array]]:
        """For each matrix, its integers as [outputs, inputs], their scales, and the shift of its bias."""
        floats = [_matrix(matrix.node) for matrix in self.matrices]
        rounded = [round_weight(matrix, 0) for matrix in floats]
        for block, moments in self._statistics.take_moments():
            if not np.isfinite(moments).all():
                continue
            gptq = Gptq(moments, _DAMPING)
            for matrix, weight in zip(floats, rounded, strict=True):
                codes, _ = gptq.round(matrix[:, block], weight.scale[:, None], -127, 127)
                weight.integers[:, block] = codes

        mean_by_group = self._statistics.mean.reshape(self._groups, -1)
        results = []
        for matrix, weight in zip(floats, rounded, strict=True):
            errors = matrix - weight.integers * weight.scale[:, None]
            errors_by_group = errors.reshape(self._groups, -1, matrix.shape[1])
            bias_shift = np.einsum("goi,gi->go", errors_by_group, mean_by_group).ravel()
            results.append({"integers": weight.integers, "scale": weight.scale, "bias_shift": bias_shift})
        return results


def compensate(plans: Sequence[Plan]) -> None:
    """Layers that have equal weights pool what they read, so that the graphs of a bundle can still share them.

    No matrix's result depends on which others are rounded, so a build with another recipe can reuse it.
    """
    matrices = _matrices(plans)
    if not matrices:
        return
    samples = {}
    for plan in plans:
        if plan.component.samples:
            samples[plan] = plan.affordable_samples(plan.component.samples, _MULTIPLY_ADDS, _SAMPLE_COUNTS)

    with cache.entry(*[_ingredients(plan, samples[plan]) for plan in samples]) as entry:
        missing = [matrix for matrix in matrices if not entry.has(matrix.step)]
        if missing:
            _round(missing, samples, entry)
        for matrix in matrices:
            _leave_in_the_graphs(matrix, entry.load(matrix.step))


def compensated_weight(weight: ir.Value, axis: int | None, least_scale: Floats) -> QuantizedWeight:
    """The weight in 8 bits. A channel whose scale must be raised to `least_scale` is rounded to the nearest."""
    compensated: QuantizedWeight | None = weight.meta.get(_ROUNDED)
    if compensated is not None and compensated.axis == axis and compensated.scale.min() >= least_scale.max():
        return compensated
    nearest = round_weight(weights(weight), axis, least_scale)
    if compensated is None or axis is None:
        return nearest
    others = tuple(other for other in range(nearest.integers.ndim) if other != axis)
    is_unscaled = np.abs(nearest.integers).max(axis=others, keepdims=True) == 127
    return replace(nearest, integers=np.where(is_unscaled, compensated.integers, nearest.integers))


def corrected_bias(node: ir.Node, bias: Floats) -> Floats:
    shift = node.meta.get(_BIAS_SHIFT)
    if shift is None or bias.shape != shift.shape:
        return bias
    corrected: Floats = bias + shift
    return corrected


def _matrices(plans: Sequence[Plan]) -> list[_Matrix]:
    by_content: dict[Hashable, _Matrix] = {}
    for plan in plans:
        if not plan.component.samples:
            continue
        for node in _layers(plan):
            key = (content_digest(_matrix(node)), attribute(node, "group", 1))
            by_content.setdefault(key, _Matrix()).layers.append((plan, node))
    return list(by_content.values())


def _ingredients(plan: Plan, samples: Sequence[Sample]) -> object:
    """All that decides what the graph's layers read. The source's hash stands for any operator that is opaque."""
    component = plan.component
    digests = []
    for arrays in (component.fixed, *samples):
        digests.append({name: content_digest(array) for name, array in arrays.items()})
    return component.name, component.source.sha256, component.source.revision, graph_digest(plan.graph), digests


def _round(matrices: Sequence[_Matrix], samples: Mapping[Plan, Sequence[Sample]], entry: cache.Entry) -> None:
    by_inputs: dict[Hashable, list[_Matrix]] = {}
    for matrix in matrices:
        by_inputs.setdefault(matrix.inputs, []).append(matrix)
    all_readers = [_Readers(sharing) for sharing in by_inputs.values()]

    # BLAS sums in an order that depends on its number of threads. One last bit can flip a code, and GPTQ hands that on
    # to the later columns, so with more threads the weights would depend on the machine's cores.
    with (
        progress.step("round the weights", len(matrices)) as advance,
        threadpool_limits(1, user_api="blas"),
        ThreadPoolExecutor(resources.cores()) as pool,
    ):
        for plan, its_samples in samples.items():
            _observe(plan, its_samples, all_readers, pool)
        for readers in all_readers:
            for matrix, arrays in zip(readers.matrices, readers.round(), strict=True):
                entry.save(matrix.step, arrays)
                advance(1)


def _leave_in_the_graphs(matrix: _Matrix, arrays: Mapping[str, Array]) -> None:
    by_rows = np.ascontiguousarray(arrays["integers"])
    by_columns = None
    for _, node in matrix.layers:
        weight = operand(node, 1)
        if _is_by_columns(node):
            if by_columns is None:
                by_columns = np.ascontiguousarray(by_rows.T)
            weight.meta[_ROUNDED] = QuantizedWeight.symmetric(by_columns, arrays["scale"], 1)
        else:
            weight.meta[_ROUNDED] = QuantizedWeight.symmetric(by_rows.reshape(dims(weight)), arrays["scale"], 0)
        node.meta[_BIAS_SHIFT] = arrays["bias_shift"]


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


def _observe(plan: Plan, samples: Sequence[Sample], all_readers: Sequence[_Readers], pool: Executor) -> None:
    """Run the float graph, and add what its layers read to their statistics."""
    tensor_names: set[str] = set()
    for readers in all_readers:
        tensor_names.update(name_of(operand(node)) for node in readers.nodes_in(plan))
    if not tensor_names:
        return
    whole, complete = plan.component.runnable(plan.component.model)
    model = model_computing(whole.graph, tensor_names, plan.component.name)
    for number, sample in enumerate(samples):
        tensors = dict(sample)
        if model:
            tensors.update(model.run(complete(sample)))
        observe = functools.partial(
            _Readers.observe, plan=plan, tensors=tensors, most_rows=_ROWS // len(samples), seed=number
        )
        list(pool.map(observe, all_readers))


def _is_by_columns(node: ir.Node) -> bool:
    return node.op_type != "Conv" and not attribute(node, "transB", 0)


def _matrix(node: ir.Node) -> Floats:
    """The weights as [outputs, inputs]."""
    weight = weights(node.inputs[1])
    if _is_by_columns(node):
        return weight.T
    return weight.reshape(len(weight), -1)
