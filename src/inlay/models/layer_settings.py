"""The numbers that describe one layer of a decoder. Any of them may differ from layer to layer."""

from dataclasses import dataclass

from inlay.models.rope import Rope, TabledRope


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """What a block knows of the layer that it is in."""

    index: int
    hidden_size: int
    intermediate_size: int
    norm_epsilon: float
    # These are the projections that have a bias.
    biased: frozenset[str]
    heads: int
    kv_heads: int
    head_size: int
    attention_scale: float
    # With a cap, a score x becomes cap * tanh(x / cap).
    score_cap: float | None = None
    rope: Rope | TabledRope | None = None
    # A token sees this many positions, itself included, or all of them if there is no window.
    window: int | None = None
    # A layer may read the keys and the values of this earlier one, and have none of its own.
    cache_of: int | None = None
    lends_cache: bool = False
    # If this is set, the stream is multiplied by a number of the layer's own after its last block.
    scales_stream: bool = False

    @property
    def cache_layer(self) -> int:
        """The layer whose cache this one reads."""
        return self.index if self.cache_of is None else self.cache_of

    @property
    def group_size(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.kv_heads

    @property
    def query_scale(self) -> float:
        """What the graphs leave to the weights or the RoPE tables: the attention's scale, and the division by a cap."""
        return self.attention_scale / (self.score_cap or 1)

    @property
    def rotated_size(self) -> int:
        """How many of a head's channels RoPE rotates."""
        if self.rope is None:
            return 0
        return self.rope.rotated_size

    def tensor(self, name: str) -> str:
        """The name in a graph of the tensor that has this name within the layer."""
        return f"layer{self.index}.{name}"

    def result(self, name: str) -> str:
        """As `tensor`, but for a projection with a bias it names the sum, and not the product."""
        if name in self.biased:
            return self.tensor(f"{name}.biased")
        return self.tensor(name)
