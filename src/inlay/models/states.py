"""What a decoder's layers carry from one step to the next. A block declares it, and the manifest records it."""

import math
from collections.abc import Iterable
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, model_validator

from inlay.models.interface import CacheTensor

StateKind = Literal["full_cache", "window", "recurrent", "cross_attention"]
StateLayout = Literal["rows", "columns", "columns_declared_as_rows"]
StateType = Literal["uint8", "uint16", "float16", "float32"]


class StateSpec(BaseModel):
    """One tensor of a layer's state. The graphs read all of it as `input`, and it starts filled with `zero_point`.

    The kind says what `output` holds, and what becomes of that:

    - "full_cache": a row for each token of the step. The real tokens' rows are put at their positions. The shape has
      "context" for the axis of positions, as a bundle may have graphs for several context lengths.
    - "window": a row for each token of the step. The real tokens' rows enter at the end, and the oldest leave.
    - "recurrent": the whole state after the step's last real token, which replaces the one before.
    - "cross_attention": the whole state, which an encoder gives before the first step. No step changes it.

    The layout says where the tokens of a full cache or a window lie. With "rows" they are along the second last axis,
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
    # The stored value that stands for zero. A full cache needs none, as the mask hides what has not been written.
    zero_point: NonNegativeInt = 0

    @model_validator(mode="after")
    def _shape_suits_the_kind(self) -> Self:
        if self.kind in ("full_cache", "window") and len(self.shape) < 2:
            raise ValueError(f'the shape of "{self.input}" needs an axis of tokens and one of channels')
        if self.kind == "full_cache":
            if self.shape.count("context") != 1 or self.shape[self.token_axis] != "context":
                raise ValueError(f'the shape of "{self.input}" needs "context" as its axis of tokens, and nowhere else')
        elif "context" in self.shape:
            raise ValueError(f'the shape of "{self.input}" has "context", which is only for a full cache')
        if self.zero_point and (np.dtype(self.dtype).kind != "u" or self.zero_point > np.iinfo(self.dtype).max):
            raise ValueError(f'"{self.input}" is {self.dtype}, which cannot have the zero point {self.zero_point}')
        return self

    @property
    def token_axis(self) -> int:
        """The axis of the declared shape along which the tokens of a full cache or a window lie."""
        if self.layout == "columns":
            return -1
        return -2

    def input_shape(self, context_length: int) -> tuple[int, ...]:
        """The shape that the graphs of this context length declare for the input."""
        sizes = []
        for size in self.shape:
            if size == "context":
                sizes.append(context_length)
            else:
                sizes.append(size)
        return tuple(sizes)

    def size_in_bytes(self, context_length: int) -> int:
        return math.prod(self.input_shape(context_length)) * np.dtype(self.dtype).itemsize


def key_value_cache(
    layer: int, heads: int, head_size: int, dtype: StateType, key_layout: StateLayout = "rows"
) -> tuple[StateSpec, StateSpec]:
    """The keys and the values of a self-attention layer, as full caches."""
    keys = CacheTensor("k", layer)
    values = CacheTensor("v", layer)
    value_shape: tuple[int | Literal["context"], ...] = (1, heads, "context", head_size)
    key_shape = value_shape
    if key_layout == "columns":
        key_shape = (1, heads, head_size, "context")
    return (
        StateSpec(kind="full_cache", input=keys.past, output=keys.new, shape=key_shape, dtype=dtype, layout=key_layout),
        StateSpec(kind="full_cache", input=values.past, output=values.new, shape=value_shape, dtype=dtype),
    )


def allow_drafts(states: Iterable[StateSpec]) -> bool:
    """Whether a step can compute a tree of guesses. Attention can mask a token's siblings, and nothing else can."""
    return all(state.kind in ("full_cache", "cross_attention") for state in states)


def total_bytes(states: Iterable[StateSpec], context_length: int) -> int:
    """The memory that one sequence's states take."""
    return sum(state.size_in_bytes(context_length) for state in states)
