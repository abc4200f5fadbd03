"""The options that a caller may give with one item."""

from dataclasses import dataclass
from typing import Literal

ItemTruncation = Literal["auto"]


@dataclass(frozen=True)
class ItemOptions:
    """How to read one item. `Session.predict` documents them."""

    prompt_name: str | None = None
    truncation: ItemTruncation | None = None
    track: int | None = None
