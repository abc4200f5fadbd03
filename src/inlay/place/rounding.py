"""Round, on the host, the whole numbers that leave the NPU.

It gives 3 as 3.0000002 or 2.9999998, which a comparison or a cast then takes for another number.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.builder import constant_value
from inlay.graph.parts import parts_of
from inlay.graph.values import HOST_WORK, ORIGIN, is_float, name_of, origin, results
from inlay.graph.whole_numbers import whole_number_tensors
from inlay.place.plan import Plan
from inlay.place.verdicts import nodes_on_npu
from inlay.rewrite.editor import unique_name


def round_whole_numbers(plan: Plan) -> None:
    """Give outputs, and readers on the CPU, the rounded tensor. A second call adds only what has become needed."""
    whole = whole_number_tensors(plan.graph)
    on_npu = nodes_on_npu(plan.decisions)
    has_added = False
    for node in list(plan.graph):
        if node not in on_npu:
            continue
        for value in results(node):
            if is_float(value) and value.name not in plan.component.encodings:
                has_added |= _round_if_whole(plan, value, whole, on_npu)
    if has_added:
        plan.decide()


def _round_if_whole(plan: Plan, value: ir.Value, whole: set[str], on_npu: set[ir.Node]) -> bool:
    """If the tensor leaves the NPU, round all of it or those of its parts that are whole. Returns whether it did."""
    # A branch or a loop body reads from the CPU too, and is no node of this graph.
    readers = []
    for reader, index in value.uses():
        if reader not in on_npu and not reader.meta.get(HOST_WORK):
            readers.append((reader, index))
    if not readers and not value.is_graph_output():
        return False

    if value.name in whole:
        _round(plan, value, readers, None)
        return True
    whole_parts = [places for part, places in parts_of(value).items() if part.name in whole]
    if whole_parts:
        _round(plan, value, readers, np.any(whole_parts, axis=0))
        return True
    return False


def _round(plan: Plan, value: ir.Value, readers: Sequence[tuple[ir.Node, int]], places: Array | None) -> None:
    """Round the tensor, or only these `places` in it."""
    graph = plan.graph
    producer = value.producer()
    assert producer is not None
    name = name_of(value)
    nodes = [ir.node("Round", [value])]
    if places is not None:
        mask = constant_value(graph, unique_name(graph, f"{name}/is_whole"), places)
        nodes.append(ir.node("Where", [mask, nodes[0].outputs[0], value]))
    for node in nodes:
        node.name = unique_name(graph, f"{origin(producer)}/{node.op_type}")
        node.meta[HOST_WORK] = True
        node.meta[ORIGIN] = origin(producer)
        result = node.outputs[0]
        result.name = unique_name(graph, f"{name}/rounded")
        result.type = value.type
        result.shape = value.shape
    graph.insert_after(producer, nodes)

    rounded = nodes[-1].outputs[0]
    for reader, index in readers:
        reader.replace_input_with(index, rounded)
    if value.is_graph_output():
        value.name = unique_name(graph, f"{name}/unrounded")
        rounded.name = name
        graph.outputs[graph.outputs.index(value)] = rounded
        if name in plan.ranges:
            plan.ranges[name_of(value)] = plan.ranges[name]
