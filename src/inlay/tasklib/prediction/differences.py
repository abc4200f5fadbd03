"""The items on which a bundle is furthest from its float model."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from inlay.measures import Tally
from inlay.report.predictions import caption
from inlay.task_results import Difference
from inlay.tasklib.modalities.encoder import ItemEncoder
from inlay.tasklib.modalities.reader import Items
from inlay.tasklib.prediction.drawing import drawn
from inlay.tasklib.prediction.head import Head

_MOST_SHOWN = 8
_PICTURE_SIDE = 400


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
        answers = head.answer(item, tally.ours[index]), head.answer(item, tally.expected[index])
        ours, expected = map(caption, answers)
        difference = Difference(items.name_of(source), ours, expected, head.value([outcomes[index]]))
        photo = items.photo(source)
        if photo is not None:
            our_picture, expected_picture = [_picture(photo, answer) for answer in answers]
            difference = replace(difference, our_picture=our_picture, expected_picture=expected_picture)
        differences.append(difference)
    return tuple(differences)


def _picture(photo: Image.Image, answer: Mapping[str, Any]) -> bytes:
    content = io.BytesIO()
    drawn(photo, answer, _PICTURE_SIDE).save(content, "JPEG")
    return content.getvalue()
