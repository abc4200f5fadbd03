"""A task's whole way from an item to its answer, as the graphs of an export."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from inlay.backends.handover import TaskExample, TaskGraph
from inlay.tasklib.modalities.encoder import EncodesInGraph
from inlay.tasklib.prediction.head import AnswersInGraph

if TYPE_CHECKING:
    from inlay.graph.expressions import HostGraph, RunNetwork


def task_graphs(encoder: EncodesInGraph, head: AnswersInGraph, item: object) -> list[TaskGraph]:
    """One for each of the bundle's graphs. `item` is the photo or the text for the self-test."""

    def write(graph: str, host: HostGraph, run_network: RunNetwork) -> None:
        encoded = encoder.encode_in(host, graph)
        outputs = {}
        for name, output in run_network(encoded.arrays).items():
            outputs[name] = output.finite("the model's output is infinite or NaN for this item")
        head.answer_in(host, encoded, outputs)

    def example(graph: str) -> TaskExample:
        held, encoded = encoder.held_and_encoded(item, graph)
        return TaskExample(held, encoded.arrays)

    graphs = []
    for graph in encoder.graphs_by_capacity:
        graphs.append(TaskGraph(graph, functools.partial(write, graph), functools.partial(example, graph)))
    return graphs
