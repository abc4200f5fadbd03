"""A prompt is a list of spans. Each is either tokens, or rows of embeddings such as an encoder makes of a photo."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from inlay.errors import InputError
from inlay.graph.arrays import Floats


class EmbeddingSpan:
    """Rows, [positions, hidden size], that take the place of the embedding lookup's.

    They are real numbers in the space that the decoder's first part reads. So they are scaled and rotated as the
    bundle's own table is, which is what `ConditionedWeights.embedding` gives.

    The `placeholder` stands for each row wherever a token is needed, as in a repetition penalty or a draft.
    """

    def __init__(self, rows: ArrayLike, placeholder: int = 0) -> None:
        # This is a copy, so that the caller cannot change the rows after they are hashed.
        self.rows: Floats = np.array(rows, np.float32, order="C")
        if self.rows.ndim != 2:
            raise InputError(
                f"the embeddings have the shape {list(self.rows.shape)}.", "give a matrix with a row for each position"
            )
        if not np.isfinite(self.rows).all():
            raise InputError("the embeddings are infinite or NaN.", "check the encoder that made them, and its input")
        self.placeholder = placeholder
        self.sha256 = hashlib.sha256(self.rows.data).hexdigest()


Span = Sequence[int] | EmbeddingSpan


@dataclass(frozen=True)
class EmbeddingRow:
    """One position of an `EmbeddingSpan`. Two are equal if they have the same place in spans of the same rows."""

    span_sha256: str
    index: int
    placeholder: int
    values: Floats = field(compare=False, repr=False)


# What a decoder reads at one position.
PromptItem = int | EmbeddingRow


def flatten(spans: Iterable[Span]) -> list[PromptItem]:
    """An item for each position, so that a prompt can be cut into windows, and compared with another, anywhere."""
    items: list[PromptItem] = []
    for span in spans:
        if isinstance(span, EmbeddingSpan):
            for index, values in enumerate(span.rows):
                items.append(EmbeddingRow(span.sha256, index, span.placeholder, values))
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
