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
from inlay.rewrite.editor import unique_name


def round_whole_numbers(plan: Plan) -> None:
    """Give outputs, and readers on the CPU, the rounded tensor. A second call adds only what has become needed."""
    whole = whole_number_tensors(plan.graph)
    on_npu = {node for node, decision in plan.decisions.items() if decision.precisions}
    added = False
    for node in [node for node in plan.graph if node in on_npu]:
        for value in filter(is_float, results(node)):
            # A branch or a loop body reads from the CPU too, and is no node of this graph.
            readers = [
                (each, index) for each, index in value.uses() if each not in on_npu and not each.meta.get(HOST_WORK)
            ]
            if value.name in plan.component.encodings or not (readers or value.is_graph_output()):
                continue
            places = [where for part, where in parts_of(value).items() if part.name in whole]
            if value.name in whole or places:
                _round(plan, value, readers, None if value.name in whole else np.any(places, axis=0))
                added = True
    if added:
        plan.decide()


def _round(plan: Plan, value: ir.Value, readers: Sequence[tuple[ir.Node, int]], places: Array | None) -> None:
    """Round the tensor, or only these `places` in it."""
    graph = plan.graph
    maker = value.producer()
    assert maker is not None
    name = name_of(value)
    nodes = [ir.node("Round", [value])]
    if places is not None:
        mask = constant_value(graph, unique_name(graph, f"{name}/is_whole"), places)
        nodes.append(ir.node("Where", [mask, nodes[0].outputs[0], value]))
    for node in nodes:
        node.name = unique_name(graph, f"{origin(maker)}/{node.op_type}")
        node.meta.update({HOST_WORK: True, ORIGIN: origin(maker)})
        node.outputs[0].name = unique_name(graph, f"{name}/rounded")
        node.outputs[0].type = value.type
        node.outputs[0].shape = value.shape
    graph.insert_after(maker, nodes)
    rounded = nodes[-1].outputs[0]
    for reader, index in readers:
        reader.replace_input_with(index, rounded)
    if value.is_graph_output():
        value.name = unique_name(graph, f"{name}/unrounded")
        rounded.name = name
        graph.outputs[graph.outputs.index(value)] = rounded
        if name in plan.ranges:
            plan.ranges[name_of(value)] = plan.ranges[name]
