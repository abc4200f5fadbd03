"""What a decoder computes, but for its weights."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from inlay.models.blocks.storage import FLOAT_STATES, StateStorage
from inlay.models.families import Family
from inlay.models.layer_spec import LayerSpec
from inlay.models.rope import Rope, TabledRope
from inlay.models.states import StateSpec


class MaskSpec(NamedTuple):
    """Layers that agree in these share a mask."""

    window: int | None
    # The mask's rows may repeat for each of the query heads that share a key head.
    group_size: int


class RopeSpec(NamedTuple):
    """Layers that agree in these share their RoPE tables. The scale counts, as a back end may fold it into them."""

    rope: Rope | TabledRope
    query_scale: float


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    specs: tuple[LayerSpec, ...]
    # With a cap, a logit x becomes cap * tanh(x / cap).
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    # This scales what each block adds to the stream.
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # If this is set, the rows that take the place of some embeddings, as a photo's do, may attend to later ones.
    rows_attend_both_ways: bool = False
    unread_settings: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return len(self.specs)

    @property
    def weights_in_the_head(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weights_in_the_largest_layer(self) -> int:
        return max(spec.weight_count for spec in self.specs)

    @property
    def weight_count(self) -> int:
        """How many weights the matrices of all the layers and of the head have."""
        return sum(spec.weight_count for spec in self.specs) + self.weights_in_the_head

    def states(self, storage: StateStorage = FLOAT_STATES) -> tuple[StateSpec, ...]:
        """The states of all the layers, in order."""
        states: list[StateSpec] = []
        for spec in self.specs:
            states.extend(spec.states(storage))
        return tuple(states)

    @property
    def has_recurrent_states(self) -> bool:
        return any(state.kind == "recurrent" for state in self.states())

    @functools.cached_property
    def ropes(self) -> tuple[RopeSpec, ...]:
        """Each different RoPE. Its place here is the number in the names of its tables."""
        ropes = []
        for spec in self.specs:
            if spec.rope is None:
                continue
            rope = RopeSpec(spec.rope, spec.query_scale)
            if rope not in ropes:
                ropes.append(rope)
        return tuple(ropes)

    def rope_number(self, spec: LayerSpec) -> int | None:
        if spec.rope is None:
            return None
        return self.ropes.index(RopeSpec(spec.rope, spec.query_scale))

    @functools.cached_property
    def masks(self) -> tuple[MaskSpec, ...]:
        """Each different mask. Its place here is the number in its name."""
        masks = []
        for spec in self.specs:
            mask = MaskSpec(spec.window, spec.group_size)
            if spec.mixer.attends and mask not in masks:
                masks.append(mask)
        return tuple(masks)

    def mask_number(self, spec: LayerSpec) -> int | None:
        if not spec.mixer.attends:
            return None
        return self.masks.index(MaskSpec(spec.window, spec.group_size))

    @property
    def short_factors_end(self) -> int | None:
        """The longest text that uses LongRoPE's short factors, if the model has such factors."""
        for rope, _ in self.ropes:
            if rope.short_factors_end:
                return rope.short_factors_end
        return None

    def factors_change_at(self, context_length: int) -> int | None:
        """The longest text that uses LongRoPE's short factors, if a text in this context can be longer."""
        end = self.short_factors_end
        if end and end < context_length:
            return end
        return None

    def within(self, context_length: int) -> Self:
        """The config without the windows that hide nothing in this context."""
        specs = []
        for spec in self.specs:
            if spec.window and spec.window >= context_length:
                specs.append(replace(spec, window=None))
            else:
                specs.append(spec)
        return replace(self, specs=tuple(specs))
