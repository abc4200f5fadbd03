"""What a decoder's layers carry from one step to the next. A block declares it, and the manifest records it."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

from inlay.models.interface import CacheTensor

StateKind = Literal["full_cache", "sliding_cache", "window", "recurrent", "cross_attention"]
StateLayout = Literal["rows", "columns", "columns_declared_as_rows"]
StateType = Literal["uint8", "uint16", "float16", "float32"]

# For prefix reuse, the host keeps the states of a fixed size as they were before so many of the last prefill windows.
MOST_SNAPSHOTS = 4


class StateSpec(BaseModel):
    """One tensor of a layer's state. The graphs read all of it as `input`, and it starts filled with `zero_point`.

    The kind says what `output` holds, and what becomes of that:

    - "full_cache": a row for each token of the step. The real tokens' rows are put at their positions. The shape has
      "context" for the axis of positions, as a bundle may have graphs for several context lengths.
    - "sliding_cache": the same, for attention that sees only `window` positions. The graphs read a ring of at most that
      many rows, in which a position's row is its remainder by the ring's length.
    - "window": a row for each token of the step. The real tokens' rows enter at the end, and the oldest leave.
    - "recurrent": the whole state after the step's last real token, which replaces the one before.
    - "cross_attention": the whole state, which an encoder gives before the first step. No step changes it.

    The layout says where the tokens of a cache or a window lie. With "rows" they are along the second last axis,
    and with "columns" along the last. With "columns_declared_as_rows" the graphs declare the input and give the output
    as for "rows", while the input's memory holds columns.
    """

    model_config = ConfigDict(frozen=True)

    kind: StateKind
    input: str
    output: str
    shape: tuple[PositiveInt | Literal["context"], ...]
    dtype: StateType
    layout: StateLayout = "rows"
    # The stored value that stands for zero. A cache needs none, as the mask hides what has not been written.
    zero_point: NonNegativeInt = 0
    window: PositiveInt | None = None

    @model_validator(mode="after")
    def _shape_suits_the_kind(self) -> Self:
        if (self.kind == "sliding_cache") != (self.window is not None):
            raise ValueError(f'"{self.input}" needs a "window" if it is a sliding cache, and else takes none')
        if (self.is_cache or self.kind == "window") and len(self.shape) < 2:
            raise ValueError(f'the shape of "{self.input}" needs an axis of tokens and one of channels')
        if self.is_cache:
            if self.shape.count("context") != 1 or self.shape[self.token_axis] != "context":
                raise ValueError(f'the shape of "{self.input}" needs "context" as its axis of tokens, and nowhere else')
        elif "context" in self.shape:
            raise ValueError(f'the shape of "{self.input}" has "context", which is only for a cache')
        if self.zero_point and (np.dtype(self.dtype).kind != "u" or self.zero_point > np.iinfo(self.dtype).max):
            raise ValueError(f'"{self.input}" is {self.dtype}, which cannot have the zero point {self.zero_point}')
        return self

    @property
    def is_cache(self) -> bool:
        """Whether it holds keys or values by their positions, of which a mask says which are seen."""
        return self.kind in ("full_cache", "sliding_cache")

    @property
    def has_fixed_size(self) -> bool:
        """Whether tokens change it, and it keeps nothing by their positions."""
        return self.kind in ("window", "recurrent")

    @property
    def cache_names(self) -> CacheTensor:
        """All the names of a cache, which has the name of its new rows as its output."""
        return CacheTensor.of_new(self.output)

    @property
    def token_axis(self) -> int:
        """The axis of the declared shape along which the tokens of a cache or a window lie."""
        if self.layout == "columns":
            return -1
        return -2

    def input_shape(self, context_length: int) -> tuple[int, ...]:
        """The shape that the graphs of this context length declare for the input."""
        sizes = []
        for size in self.shape:
            if size == "context":
                sizes.append(cached_rows(self.window, context_length))
            else:
                sizes.append(size)
        return tuple(sizes)

    def unwindowed(self) -> "StateSpec":
        """A sliding cache as the full cache of which it shows the end."""
        return self.model_copy(update={"kind": "full_cache", "window": None})

    def size_in_bytes(self, context_length: int) -> int:
        return math.prod(self.input_shape(context_length)) * np.dtype(self.dtype).itemsize


def cached_rows(window: int | None, context_length: int) -> int:
    """How many rows of its cache a layer with this sliding window, or with none, reads in a step."""
    if window is None:
        return context_length
    return min(window, context_length)


def key_value_cache(
    layer: int,
    heads: int,
    head_size: int,
    dtype: StateType,
    key_layout: StateLayout = "rows",
    window: int | None = None,
) -> tuple[StateSpec, StateSpec]:
    """The keys and the values of a self-attention layer."""

    def cache(names: CacheTensor, layout: StateLayout) -> StateSpec:
        shape: tuple[int | Literal["context"], ...] = (1, heads, "context", head_size)
        if layout == "columns":
            shape = (1, heads, head_size, "context")
        full = StateSpec(kind="full_cache", input=names.past, output=names.new, shape=shape, dtype=dtype, layout=layout)
        if window is None:
            return full
        return full.model_copy(update={"kind": "sliding_cache", "input": names.recent, "window": window})

    return cache(CacheTensor("k", layer), key_layout), cache(CacheTensor("v", layer), "rows")


def allow_drafts(states: Iterable[StateSpec]) -> bool:
    """Whether a step can compute a tree of guesses. Attention can mask a token's siblings, and nothing else can."""
    return all(state.is_cache or state.kind == "cross_attention" for state in states)


def total_bytes(states: Iterable[StateSpec], context_length: int) -> int:
    """The memory of one sequence's states, as the graphs read them."""
    return sum(state.size_in_bytes(context_length) for state in states)


def history_bytes(states: Sequence[StateSpec], context_length: int) -> int:
    """The memory that lets the host rewind: the rows that sliding caches have dropped, and the others' snapshots."""
    sliding = [state.unwindowed() for state in states if state.kind == "sliding_cache"]
    fixed = [state for state in states if state.has_fixed_size]
    return total_bytes(sliding, context_length) + MOST_SNAPSHOTS * total_bytes(fixed, context_length)
