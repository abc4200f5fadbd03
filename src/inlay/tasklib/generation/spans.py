"""A prompt is a list of spans. Each is either tokens, or rows of embeddings such as an encoder makes of a photo."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from inlay.errors import InputError
from inlay.graph.arrays import Array, Floats
from inlay.models import interface


class RowSpan(ABC):
    """Rows, [positions, hidden size], that take the place of the embedding lookup's.

    They are real numbers in the space that the decoder's first part reads. So they are scaled and rotated as the
    bundle's own table is, which is what `ConditionedWeights.embedding` gives.

    The `placeholder` stands for each row wherever a token is needed, as in a repetition penalty or a draft.
    """

    def __init__(self, sha256: str, count: int, placeholder: int, *, attends_both_ways: bool = False) -> None:
        """Spans of the same hash have the same rows."""
        self.sha256 = sha256
        self.count = count
        self.placeholder = placeholder
        self.attends_both_ways = attends_both_ways

    @property
    @abstractmethod
    def rows(self) -> Floats: ...


class EmbeddingSpan(RowSpan):
    """Rows that the caller has made."""

    def __init__(self, rows: ArrayLike, placeholder: int = 0) -> None:
        # This is a copy, so that the caller cannot change the rows after they are hashed.
        self._rows: Floats = np.array(rows, np.float32, order="C")
        if self._rows.ndim != 2:
            raise InputError(
                f"the embeddings have the shape {list(self._rows.shape)}.", "give a matrix with a row for each position"
            )
        if not np.isfinite(self._rows).all():
            raise InputError("the embeddings are infinite or NaN.", "check the encoder that made them, and its input")
        super().__init__(hashlib.sha256(self._rows.data).hexdigest(), len(self._rows), placeholder)

    @property
    def rows(self) -> Floats:
        return self._rows


Span = Sequence[int] | RowSpan


@dataclass(frozen=True)
class EmbeddingRow:
    """One position of a `RowSpan`. Two are equal if they have the same place in spans of the same rows."""

    span_sha256: str
    index: int
    placeholder: int
    span: RowSpan = field(compare=False, repr=False)

    @property
    def reach(self) -> int:
        """How many later positions it attends to."""
        if self.span.attends_both_ways:
            return self.span.count - 1 - self.index
        return 0


# What a decoder reads at one position.
PromptItem = int | EmbeddingRow


def flatten(spans: Iterable[Span]) -> list[PromptItem]:
    """An item for each position, so that a prompt can be cut into windows, and compared with another, anywhere."""
    items: list[PromptItem] = []
    for span in spans:
        if isinstance(span, RowSpan):
            for index in range(span.count):
                items.append(EmbeddingRow(span.sha256, index, span.placeholder, span))
        else:
            items.extend(span)
    return items


def token_ids(items: Iterable[PromptItem]) -> list[int]:
    """The tokens, with its placeholder for each row of embeddings."""
    tokens = []
    for item in items:
        if isinstance(item, EmbeddingRow):
            tokens.append(item.placeholder)
        else:
            tokens.append(item)
    return tokens


def rows_before(items: Sequence[PromptItem], place: int) -> int:
    """How many items before this place attend to the one there, and so must be read in the same step as it."""
    item = items[place] if place < len(items) else None
    if isinstance(item, EmbeddingRow) and item.span.attends_both_ways:
        return item.index
    return 0


def given_rows(items: Sequence[PromptItem], window: int, row_size: int | None) -> dict[str, Array]:
    """What the host's graph reads of a step's rows. `row_size` is None for a graph that takes none."""
    rows = np.zeros((1, window, row_size or 0), np.float32)
    is_given = np.zeros((1, window, 1), np.int64)
    reach = np.zeros(window, np.int64)
    for place, item in enumerate(items):
        if not isinstance(item, EmbeddingRow):
            continue
        if row_size is None:
            raise InputError("this bundle's decoder takes only tokens, and no embeddings.", "build it again")
        row = item.span.rows[item.index]
        if len(row) != row_size:
            raise InputError(
                f"a row of embeddings has {len(row):,} values, and the decoder takes {row_size:,}.",
                "give rows of the model's hidden size",
            )
        rows[0, place] = row
        is_given[0, place] = 1
        reach[place] = item.reach
    return {interface.GIVEN_ROWS: rows, interface.IS_GIVEN: is_given, interface.REACH: reach}
