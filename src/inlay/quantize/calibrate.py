"""Measure the range of every tensor of a float graph."""

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.builder import constant_value
from inlay.graph.cpu import CpuModel
from inlay.graph.opaque import opaque_results
from inlay.graph.ranges import Range
from inlay.graph.values import dims, is_float, name_of, results
from inlay.place.plan import Plan
from inlay.quantize.clipping import Tails, block_count, clippable_tensors, clipped_ranges
from inlay.quantize.mask_depth import fit_masks, make_room_for_floors
from inlay.quantize.score_ranges import make_room_for_scores
from inlay.rewrite.masks import TAME_DEPTH


def _zeroing_nodes(graph: ir.Graph, value: ir.Value, limit: float) -> list[ir.Node]:
    """Nodes whose last result is the value, with 0 wherever its magnitude reaches the limit."""
    limit_value = constant_value(graph, f"{value.name}/limit", np.float32(limit))
    zero = constant_value(graph, f"{value.name}/zero", np.float32(0))
    magnitude = ir.node("Abs", [value])
    is_small = ir.node("Less", [magnitude.outputs[0], limit_value])
    kept = ir.node("Where", [is_small.outputs[0], value, zero])
    nodes = [magnitude, is_small, kept]
    for node in nodes:
        node.outputs[0].name = f"{value.name}/open/{node.op_type}"
    return nodes


def _add_extremes_as_outputs(graph: ir.Graph, value: ir.Value, ignored_beyond: float | None, blocks: int) -> None:
    """A block has every `blocks`-th element, as large values tend to be neighbours."""
    nodes = []
    observed = value
    if ignored_beyond:
        nodes = _zeroing_nodes(graph, value, ignored_beyond)
        observed = nodes[-1].outputs[0]
    reduced = [observed]
    if blocks > 1:
        shape = constant_value(graph, f"blocks/{blocks}", np.array([-1, blocks]))
        columns = ir.val(f"{value.name}/blocks", ir.DataType.FLOAT)
        nodes.append(ir.node("Reshape", [observed, shape], outputs=[columns]))
        reduced = [columns, constant_value(graph, "blocks/axis", np.array([0]))]
    for op_type in ("ReduceMin", "ReduceMax"):
        extreme = ir.val(f"{value.name}/extreme/{op_type}", ir.DataType.FLOAT)
        nodes.append(ir.node(op_type, reduced, {"keepdims": 0}, outputs=[extreme]))
        graph.outputs.append(extreme)
    graph.insert_after(value.producer() or graph[0], nodes)


class RangeObserver:
    """Runs a graph on samples and keeps only each tensor's extremes, so memory does not grow with their number.

    It takes `model` over and changes it. Of the tensors that are `with_tails`, it keeps more than one at each end.
    """

    def __init__(
        self,
        model: ir.Model,
        weights: Mapping[str, Array],
        only: Collection[str] | None = None,
        ignored_beyond: Mapping[str, float] | None = None,
        threads: int = 0,
        with_tails: Collection[str] = (),
    ) -> None:
        graph = model.graph
        self._outputs = [str(value.name) for value in graph.outputs]
        watched: list[ir.Value] = []
        for node in graph:
            watched.extend(node.outputs)
        if only is not None:
            watched = [value for value in (*graph.inputs, *watched) if value.name in only]
        self._watched = [str(value.name) for value in watched]
        limits = ignored_beyond or {}
        self.tails: dict[str, Tails] = {}
        self._sizes: dict[str, int] = {}
        for name, value in zip(self._watched, watched, strict=True):
            blocks = None
            if name in with_tails:
                blocks = block_count(value)
            if blocks:
                self.tails[name] = Tails()
                self._sizes[name] = math.prod(dims(value))
            _add_extremes_as_outputs(graph, value, limits.get(name), blocks or 1)
        self._model = CpuModel(model, weights, threads=threads)
        self._updating = threading.Lock()
        self._low = np.full(len(watched), np.inf)
        self._high = np.full(len(watched), -np.inf)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = list(self._model.run(feeds).values())
        minima = results[len(self._outputs) :: 2]
        maxima = results[len(self._outputs) + 1 :: 2]
        extremes = np.empty((len(self._watched), 2))
        extremes[:, 0] = [lowest.min() for lowest in minima]
        extremes[:, 1] = [highest.max() for highest in maxima]
        # Only an empty tensor has a minimum above its maximum.
        is_empty = extremes[:, 0] > extremes[:, 1]
        extremes[is_empty] = 0
        broken = np.flatnonzero(~np.isfinite(extremes).all(axis=1))
        if broken.size:
            raise InputError(
                f'tensor "{self._watched[broken[0]]}" overflows or is NaN when the float model runs.',
                "check that the model's weights are whole, and that it runs in float32",
            )
        with self._updating:
            self._low = np.minimum(self._low, extremes[:, 0])
            self._high = np.maximum(self._high, extremes[:, 1])
            for name, lowest, highest in zip(self._watched, minima, maxima, strict=True):
                if name in self.tails:
                    self.tails[name].add(Tails(lowest.ravel(), highest.ravel(), self._sizes[name]))
        return dict(zip(self._outputs, results, strict=False))

    @property
    def ranges(self) -> dict[str, Range]:
        extremes = zip(self._watched, self._low, self._high, strict=True)
        return {name: Range(float(low), float(high)) for name, low, high in extremes}


class _Measured(NamedTuple):
    ranges: Mapping[str, Range]
    tails: Mapping[str, Tails]


def calibrate(plans: Sequence[Plan]) -> None:
    """Give each plan its ranges. The graphs of one model get the same, so that their biases and tables are equal."""
    sample_count = 0
    for plan in plans:
        if plan.component.samples:
            sample_count += plan.component.samples.count
    with progress.step("calibrate", sample_count) as advance:
        measured = {plan: _measure(plan, advance) for plan in plans}

    for plan in plans:
        of_its_model = [measured[other] for other in plans if other.component.is_same_model_as(plan.component)]
        ranges, tails = _pooled(measured[plan], of_its_model)
        plan.ranges = dict(ranges)
        make_room_for_scores(plan.graph, plan.component.operators, plan.ranges)
        make_room_for_floors(plan.graph, plan.ranges)
        plan.exact_ranges = fit_masks(plan.history.masks, plan.ranges)
        # A tensor that has been given room beyond its samples is not to be clipped to them.
        as_measured = {name: seen for name, seen in tails.items() if plan.ranges[name] == ranges[name]}
        free = {name: span for name, span in plan.ranges.items() if name not in plan.exact_ranges}
        plan.clipped_ranges = clipped_ranges(plan.graph, free, as_measured)


def _pooled(own: _Measured, of_its_model: Sequence[_Measured]) -> _Measured:
    """What all of a model's graphs have measured of the tensors that one of them has."""
    ranges = dict(own.ranges)
    tails = {name: Tails() for name in own.tails}
    for measured in of_its_model:
        for name, span in measured.ranges.items():
            if name in ranges:
                ranges[name] = ranges[name].union(span)
        for name, seen in measured.tails.items():
            if name in tails:
                tails[name].add(seen)
    return _Measured(ranges, tails)


def _measure(plan: Plan, advance: progress.Advance) -> _Measured:
    """The range of every float tensor. Of one that carries a mask, only the open positions count."""
    tensors = list(plan.graph.inputs)
    for node in plan.graph:
        tensors.extend(results(node))
    floats = {name_of(value) for value in tensors if is_float(value)}

    mask_limits = {}
    for mask in plan.history.masks:
        for value in mask.gains:
            mask_limits[name_of(value)] = TAME_DEPTH / 2
        # An earlier calibration may have made the mask too shallow to tell from the scores.
        mask.tame()

    component = plan.component
    model, complete = component.runnable(component.model)
    is_all_passed_through = len(model.graph) == 0 and opaque_results(plan.graph)
    if is_all_passed_through:
        return _Measured({}, {})
    clippable: set[str] = set()
    if "w8a8" in plan.requests.mentioned:
        clippable = clippable_tensors(plan.graph) - set(mask_limits) - set(component.encodings)
    observer = RangeObserver(model, {}, floats, ignored_beyond=mask_limits, with_tails=clippable)
    samples = component.samples or ()
    # The samples run in their order, as any state is carried from one to the next.
    for sample in samples:
        observer.run(complete(sample))
        advance(1)
    if component.state:
        # Any of them could come first after a reset.
        for sample in samples:
            complete.reset()
            observer.run(complete(sample))
    return _Measured(observer.ranges, observer.tails)
