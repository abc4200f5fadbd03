"""The items on which a bundle is furthest from its float model."""

from collections.abc import Mapping, Sequence
from typing import Any

from inlay.measures import Tally
from inlay.report.predictions import caption
from inlay.task_results import Difference
from inlay.tasklib.modalities.encoder import ItemEncoder
from inlay.tasklib.modalities.reader import Items
from inlay.tasklib.prediction.head import Head

_MOST_SHOWN = 8


def largest_differences(
    tally: Tally, items: Items[Any], batches: Mapping[str, Sequence[object]], encoder: ItemEncoder, head: Head
) -> tuple[Difference, ...]:
    """The tally has a reading for each item of the `batches`, in their order."""
    graphs_and_sources = []
    for graph, sources in batches.items():
        for source in sources:
            graphs_and_sources.append((graph, source))
    outcomes = tally.outcomes()

    def distance(index: int) -> tuple[float, float]:
        outcome = outcomes[index]
        return outcome.total - outcome.agreed, outcome.loss

    differences = []
    furthest_first = sorted(range(len(outcomes)), key=distance, reverse=True)
    for index in furthest_first[:_MOST_SHOWN]:
        graph, source = graphs_and_sources[index]
        item = encoder.encode(source, graph)
        ours = caption(head.answer(item, tally.ours[index]))
        expected = caption(head.answer(item, tally.expected[index]))
        value = head.value([outcomes[index]])
        differences.append(Difference(items.name_of(source), ours, expected, value, items.thumbnail(source)))
    return tuple(differences)
