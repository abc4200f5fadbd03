"""What a decoder computes, but for its weights."""

from dataclasses import dataclass, replace
from typing import Self

from inlay.models.blocks.block import Block
from inlay.models.families import Family
from inlay.models.rope import Rope, TabledRope


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    norm_epsilon: float
    tied_embeddings: bool
    biased: frozenset[str]
    ropes: tuple[Rope | TabledRope, ...]  # each different one
    rope_of_layer: tuple[int | None, ...]  # its place among those; None where a layer rotates nothing
    # For each layer, how many positions a token sees, itself included; None for all of them.
    attention_windows: tuple[int | None, ...]
    attention_scale: float
    score_cap: float | None = None  # x becomes cap * tanh(x / cap)
    logit_cap: float | None = None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each block adds to the stream
    logit_scale: float = 1.0
    unread_settings: tuple[str, ...] = ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.family.blocks

    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each of a layer's projections, and of the one that a norm after a block may become."""
        own = {name: shape for block in self.blocks for name, shape in block.projection_shapes(self).items()}
        return own | {block.post: (self.hidden_size,) * 2 for block in self.blocks if block.post_norm_module}

    def norms(self) -> dict[str, tuple[str, int]]:
        """Each norm module of a checkpoint's layer, with its name here and its size."""
        return {module: norm for block in self.blocks for module, norm in block.norms(self).items()}

    @property
    def weights_in_the_head(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weights_in_a_layer(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.projection_shapes().values())

    @property
    def query_scale(self) -> float:
        """What the graphs leave to the weights or the RoPE tables: the attention's scale, and the division by a cap."""
        return self.attention_scale / (self.score_cap or 1)

    @property
    def short_factors_end(self) -> int | None:
        return next((rope.short_factors_end for rope in self.ropes if rope.short_factors_end), None)

    def factors_change_at(self, context_length: int) -> int | None:
        """The longest text that uses LongRoPE's short factors, if a text in this context can be longer."""
        short = self.short_factors_end
        return short if short and short < context_length else None

    def rotated_size(self, layer: int) -> int:
        number = self.rope_of_layer[layer]
        return 0 if number is None else self.ropes[number].rotated_size

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Each different window. It has a mask of its own."""
        return tuple(dict.fromkeys(self.attention_windows))

    def mask_of_layer(self, layer: int) -> int:
        return self.windows.index(self.attention_windows[layer])

    def within(self, context_length: int) -> Self:
        """Without the windows that hide nothing in this context."""
        windows = (window if window and window < context_length else None for window in self.attention_windows)
        return replace(self, attention_windows=tuple(windows))
