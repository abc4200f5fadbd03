"""The items on which a bundle is furthest from its float model."""

import io
from collections.abc import Sequence
from pathlib import Path

from inlay.load.media.images import open_photo
from inlay.measures import Tally
from inlay.report.predictions import caption
from inlay.results import Difference
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.items import Items, Source
from inlay.tasklib.prediction.task import Encoder

_SHOWN = 8
_THUMBNAIL = (160, 160)


def largest_differences(
    tally: Tally, items: Items, order: Sequence[tuple[str, Source]], encoder: Encoder, head: Head
) -> tuple[Difference, ...]:
    """`order` has the graph and the source of each reading in the tally."""
    outcomes = tally.outcomes()
    ranked = sorted(range(len(outcomes)), key=lambda at: (outcomes[at].agreed - outcomes[at].total, -outcomes[at].loss))
    differences = []
    for index in ranked[:_SHOWN]:
        graph, source = order[index]
        item = encoder.encode(source, graph)
        ours, expected = (caption(head.answer(item, readings[index])) for readings in (tally.ours, tally.expected))
        picture = _thumbnail(source) if isinstance(source, Path) else None
        differences.append(Difference(items.name_of(source), ours, expected, head.value([outcomes[index]]), picture))
    return tuple(differences)


def _thumbnail(file: Path) -> bytes:
    photo = open_photo(file)
    photo.thumbnail(_THUMBNAIL)
    photo.save(content := io.BytesIO(), "JPEG")
    return content.getvalue()
