"""Measure which nodes lose most at the narrower of two precisions."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import onnx_ir as ir

from inlay import progress
from inlay.graph.builder import constant_value
from inlay.graph.cpu import CpuModel
from inlay.graph.encodings import Encoding
from inlay.graph.operators import has_weights, multiply_adds
from inlay.graph.values import is_float, name_of, node_outputs, operands, results
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.trials import Trials, WidthTrial

# The runs that rank a model's parts take about these multiply-adds, within these counts of parts and of samples.
_MULTIPLY_ADDS = 3e11
_PART_COUNTS = range(12, 97)
_SAMPLE_COUNTS = range(2, 9)
# Where each run needs a quantized model of its own, there are fewer.
_SPLIT_COUNTS = range(3, 21)
_SAMPLES_FOR_A_SPLIT = 2
_MULTIPLY_ADDS_FOR_SPLITS = 1e10


class Harm(NamedTuple):
    """A loss, and the nodes that must be wide to avoid it."""

    loss: float
    nodes: Sequence[ir.Node]


def harm_of_8_bits(plan: Plan, trials: Trials, narrow: WidthTrial) -> list[Harm]:
    """Round the tensors between some layers at a time, in the float graph.

    A tensor keeps 16 bits only if its maker and its readers have them, so all those are the nodes of its harm.
    """
    work = max(sum(multiply_adds(node) for node in plan.graph), 1)
    affordable_runs = int(_MULTIPLY_ADDS / work)
    parts = _pooled(_tensors_between_layers(plan), _within(affordable_runs // _SAMPLE_COUNTS[0], _PART_COUNTS))
    numbers = trials.most_telling(narrow, _within(affordable_runs // max(len(parts), 1), _SAMPLE_COUNTS))
    samples = [trials.samples[number] for number in numbers]
    ranges = plan.ranges_for(8)

    def outputs_with_rounded(tensors: Collection[ir.Value]) -> list[Sample]:
        model = plan.component.model.clone()
        encodings = {name_of(value): Encoding.unsigned(8, *ranges[name_of(value)]) for value in tensors}
        for value in (*model.graph.inputs, *node_outputs(model.graph)):
            if value.name in encodings:
                _round(model.graph, value, encodings[name_of(value)])
        run = CpuModel(model).run
        return [plan.component.shaped(run(sample)) for sample in samples]

    exact = outputs_with_rounded(())
    harms = []
    with progress.step("find the layers that need more bits", len(parts)) as advance:
        for tensors in parts:
            loss = trials.loss(samples, outputs_with_rounded(tensors), exact)
            harms.append(Harm(loss, _nodes_around(tensors)))
            advance(1)
    return harms


def _within(count: int, counts: range) -> int:
    return min(max(count, counts[0]), counts[-1])


def _tensors_between_layers(plan: Plan) -> list[list[ir.Value]]:
    """The graph's activations, in the groups that only a layer with weights parts from each other."""
    group_of: dict[ir.Value, list[ir.Value]] = {}
    for value in (*plan.graph.inputs, *node_outputs(plan.graph)):
        if is_float(value) and value.name in plan.ranges:
            group_of[value] = [value]
    for node in plan.graph:
        if has_weights(node):
            continue
        tensors = [value for value in (*operands(node), *results(node)) if value in group_of]
        for value in tensors[1:]:
            joined = group_of[tensors[0]]
            if group_of[value] is not joined:
                other = group_of[value]
                joined.extend(other)
                group_of.update(dict.fromkeys(other, joined))
    return list({id(group): group for group in group_of.values()}.values())


def _pooled(groups: Sequence[Sequence[ir.Value]], most: int) -> list[list[ir.Value]]:
    size = math.ceil(len(groups) / most) or 1
    return [list(itertools.chain(*groups[start : start + size])) for start in range(0, len(groups), size)]


def _nodes_around(tensors: Sequence[ir.Value]) -> list[ir.Node]:
    nodes: list[ir.Node] = []
    for value in tensors:
        producer = value.producer()
        if producer is not None:
            nodes.append(producer)
        nodes += value.consumers()
    return list(dict.fromkeys(nodes))


def _round(graph: ir.Graph, value: ir.Value, encoding: Encoding) -> None:
    """Let all that read the tensor read it rounded."""
    name = name_of(value)
    scale = constant_value(graph, f"{name}/trial/scale", encoding.scale)
    zero_point = constant_value(graph, f"{name}/trial/zero", encoding.zero_point)
    integers = ir.Value(name=f"{name}/trial/integers")
    rounded = ir.Value(name=f"{name}/trial/rounded", type=value.type, shape=value.shape)
    producer = value.producer()
    value.replace_all_uses_with(rounded, replace_graph_outputs=True)
    nodes = [
        ir.node("QuantizeLinear", [value, scale, zero_point], outputs=[integers]),
        ir.node("DequantizeLinear", [integers, scale, zero_point], outputs=[rounded]),
    ]
    if producer is None:
        graph.insert_before(graph[0], nodes)
    else:
        graph.insert_after(producer, nodes)
        value.name, rounded.name = rounded.name, value.name


class _Span(NamedTuple):
    """A run of nodes by its indices. The loss is negated, so that a heap gives the most harmful run first."""

    negated_loss: float
    start: int
    end: int


def harm_of_runs(
    nodes: Sequence[ir.Node],
    narrowed: Callable[[Collection[ir.Node]], Plan],
    trials: Trials,
    narrow: WidthTrial,
    wide: WidthTrial,
) -> list[Harm]:
    """Run the model with a run of its nodes `narrowed` at a time, and always split the most harmful run next.

    That is slower than rounding tensors, and also sees what the weights and the chip's own arithmetic lose.
    """
    numbers = trials.most_telling(narrow, _SAMPLES_FOR_A_SPLIT)
    samples = [trials.samples[number] for number in numbers]
    expected = [wide.outputs[number] for number in numbers]
    work = max(sum(multiply_adds(node) for node in nodes), 1)
    splits = _within(int(_MULTIPLY_ADDS_FOR_SPLITS / work), _SPLIT_COUNTS)

    splittable = [_Span(-math.inf, 0, len(nodes))]
    single_nodes: list[_Span] = []
    with progress.step("find the layers that need more bits", splits) as advance:
        for _ in range(splits):
            if not splittable:
                break
            worst = heapq.heappop(splittable)
            middle = (worst.start + worst.end) // 2
            for start, end in ((worst.start, middle), (middle, worst.end)):
                if start == end:
                    continue
                outputs = trials.evaluator.outputs(narrowed(set(nodes[start:end])), samples)
                half = _Span(-trials.loss(samples, outputs, expected), start, end)
                if end - start > 1:
                    heapq.heappush(splittable, half)
                else:
                    single_nodes.append(half)
            advance(1)
    return [Harm(-span.negated_loss, nodes[span.start : span.end]) for span in splittable + single_nodes]
