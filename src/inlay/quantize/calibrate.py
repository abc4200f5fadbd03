"""Measure the range of every tensor of a float graph."""

import threading
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.builder import constant_value
from inlay.graph.cpu import CpuModel
from inlay.graph.encodings import Range
from inlay.graph.opaque import opaque_results
from inlay.graph.values import is_float, name_of, results
from inlay.place.plan import Plan
from inlay.quantize.mask_depth import fit_masks
from inlay.quantize.score_ranges import make_room_for_scores
from inlay.rewrite.masks import TAME_DEPTH


def _without_large(graph: ir.Graph, value: ir.Value, limit: float) -> list[ir.Node]:
    size = ir.node("Abs", [value])
    is_small = ir.node("Less", [size.outputs[0], constant_value(graph, f"{value.name}/limit", np.float32(limit))])
    kept = ir.node("Where", [is_small.outputs[0], value, constant_value(graph, f"{value.name}/zero", np.float32(0))])
    for node in (size, is_small, kept):
        node.outputs[0].name = f"{value.name}/open/{node.op_type}"
    return [size, is_small, kept]


class RangeObserver:
    """Runs a graph on samples and keeps only each tensor's extremes, so memory does not grow with their number.

    It takes `model` over and changes it.
    """

    def __init__(
        self,
        model: ir.Model,
        weights: Mapping[str, Array],
        only: Collection[str] | None = None,
        ignored_beyond: Mapping[str, float] | None = None,
        threads: int = 0,
    ) -> None:
        graph = model.graph
        self._outputs = [str(value.name) for value in graph.outputs]
        made = [value for node in graph for value in node.outputs]
        watched = made if only is None else [value for value in (*graph.inputs, *made) if value.name in only]
        self._watched = [str(value.name) for value in watched]
        for value in watched:
            steps = (
                _without_large(graph, value, limit) if (limit := (ignored_beyond or {}).get(str(value.name))) else []
            )
            seen = steps[-1].outputs[0] if steps else value
            for op_type in ("ReduceMin", "ReduceMax"):
                extreme = ir.val(f"{value.name}/extreme/{op_type}", ir.DataType.FLOAT, [])
                steps.append(ir.node(op_type, [seen], {"keepdims": 0}, outputs=[extreme]))
                graph.outputs.append(extreme)
            graph.insert_after(value.producer() or graph[0], steps)
        self._model = CpuModel(model, weights, threads=threads)
        self._updating = threading.Lock()
        self._low = np.full(len(watched), np.inf)
        self._high = np.full(len(watched), -np.inf)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        results = list(self._model.run(feeds).values())
        extremes = np.array(results[len(self._outputs) :]).reshape(-1, 2)
        extremes[extremes[:, 0] > extremes[:, 1]] = 0  # an empty tensor
        broken = np.flatnonzero(~np.isfinite(extremes).all(axis=1))
        if broken.size:
            raise InputError(
                f'tensor "{self._watched[broken[0]]}" overflows or is NaN when the float model runs.',
                "check that the model's weights are whole, and that it runs in float32",
            )
        with self._updating:
            self._low = np.minimum(self._low, extremes[:, 0])
            self._high = np.maximum(self._high, extremes[:, 1])
        return dict(zip(self._outputs, results, strict=False))

    @property
    def ranges(self) -> dict[str, Range]:
        extremes = zip(self._watched, self._low, self._high, strict=True)
        return {name: Range(float(low), float(high)) for name, low, high in extremes}


def calibrate(plans: Sequence[Plan]) -> None:
    """Give each plan its ranges. The graphs of one model get the same, so that their biases and tables are equal."""
    with progress.step(
        "calibrate", sum(each.component.samples.count for each in plans if each.component.samples)
    ) as advance:
        measured = [_measure_ranges(plan, advance) for plan in plans]
    for plan, ranges in zip(plans, measured, strict=True):
        for other, theirs in zip(plans, measured, strict=True):
            if other.component.source == plan.component.source:
                ranges = {name: span.union(theirs.get(name, span)) for name, span in ranges.items()}
        plan.ranges = ranges = dict(ranges)
        make_room_for_scores(plan.graph, plan.component.operators, ranges)
        plan.exact_ranges = fit_masks(plan.history.masks, ranges)


def _measure_ranges(plan: Plan, advance: progress.Advance) -> dict[str, Range]:
    """The range of every float tensor. Of one that carries a mask, only the open positions count."""
    tensors = (*plan.graph.inputs, *(value for node in plan.graph for value in results(node)))
    floats = {name_of(value) for value in tensors if is_float(value)}
    masked = {name_of(value): TAME_DEPTH / 2 for mask in plan.history.masks for value in mask.gains}
    for mask in plan.history.masks:  # An earlier calibration has made it too shallow to tell from the scores.
        mask.tame()
    component = plan.component
    model, complete = component.runnable(component.model)
    if not len(model.graph) and opaque_results(plan.graph):  # All of it is passed through.
        return {}
    observer = RangeObserver(model, {}, floats, ignored_beyond=masked)
    for sample in component.samples or ():  # in their order, as any state is carried along
        observer.run(complete(sample))
        advance(1)
    for sample in component.samples or () if component.state else ():  # Any of them could come first after a reset.
        complete.reset()
        observer.run(complete(sample))
    return observer.ranges
