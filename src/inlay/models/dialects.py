"""Restate the settings that some families derive from others in their config classes, as `config_json.py` reads them.

Each function takes a decoder's settings with the family's defaults, and returns those that it has worked out. It may
raise pydantic's ValidationError.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

MOST_LAYERS = 512
# This has a dict for each layer, with the settings in which that layer differs from the others.
BY_LAYER = "settings_by_layer"

Dimension = Annotated[int, Field(ge=1, le=2**24)]


class _Layers(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    num_hidden_layers: int = Field(ge=1, le=MOST_LAYERS)

    def every(self, period: int, others: str) -> list[str]:
        """Layer types in which each `period` layers end with one of full attention."""
        return [others if (index + 1) % period else "full_attention" for index in range(self.num_hidden_layers)]


class _Llama(BaseModel):
    model_type: Literal["llama"] = "llama"


def llama_within(given: Mapping[str, Any]) -> dict[str, Any]:
    """For a model whose class takes a decoder of any family."""
    _Llama.model_validate(given)
    return {}


class _Lfm2(_Layers):
    layer_types: list[Literal["full_attention", "conv"]] | None = None
    full_attn_idxs: list[int] | None = None
    intermediate_size: Dimension
    block_ff_dim: Dimension | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: PositiveFloat | None = 1.0
    block_multiple_of: Dimension = 256
    tie_word_embeddings: bool = True
    tie_embedding: bool | None = None


def lfm2(given: Mapping[str, Any]) -> dict[str, Any]:
    stated = _Lfm2.model_validate(given)
    layer_types = stated.layer_types
    if layer_types is None and stated.full_attn_idxs is not None:
        layers = range(stated.num_hidden_layers)
        layer_types = ["full_attention" if index in stated.full_attn_idxs else "conv" for index in layers]

    neurons = stated.block_ff_dim or stated.intermediate_size
    if stated.block_auto_adjust_ff_dim:
        neurons = 2 * neurons // 3
        if stated.block_ffn_dim_multiplier is not None:
            multiples = math.ceil(int(stated.block_ffn_dim_multiplier * neurons) / stated.block_multiple_of)
            neurons = multiples * stated.block_multiple_of

    is_tied = stated.tie_word_embeddings if stated.tie_embedding is None else stated.tie_embedding
    return {"layer_types": layer_types, "intermediate_size": neurons, "tie_word_embeddings": is_tied}


class _Qwen35(_Layers):
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None
    # `transformers` does not read these, and computes what these values say.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "swish"


def qwen3_5(given: Mapping[str, Any]) -> dict[str, Any]:
    stated = _Qwen35.model_validate(given)
    # Multimodal RoPE shares the channels out among three kinds of position, which are all the same in a text.
    rope = stated.rope_scaling or stated.rope_parameters or {}
    return {
        "layer_types": stated.layer_types or stated.every(stated.full_attention_interval, "linear_attention"),
        "rope_parameters": {key: value for key, value in rope.items() if not key.startswith("mrope_")},
        "rope_scaling": None,
    }


class _Gemma4Layer(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head_dim: Dimension | None = None
    num_key_value_heads: Dimension | None = None


_Gemma4Type = Literal["full_attention", "sliding_attention"]
_GEMMA4_ROPES: dict[_Gemma4Type, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Gemma4(_Layers):
    layer_types: list[_Gemma4Type] | None = Field(None, min_length=1)
    rope_parameters: dict[_Gemma4Type, dict[str, Any]] | None = None
    vocab_size: Dimension
    vocab_size_per_layer_input: NonNegativeInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None
    intermediate_size: Dimension
    use_double_wide_mlp: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    attention_k_eq_v: bool = False
    # Older files have the first two where newer ones have the third.
    global_head_dim: Dimension = 512
    num_global_key_value_heads: Dimension | None = None
    per_layer_config: dict[int, _Gemma4Layer] | None = None
    # With "vision", only the tokens of a photo see later ones.
    use_bidirectional_attention: Literal["vision"] | None = None

    @property
    def types(self) -> list[Any]:
        *earlier, _ = self.layer_types or self.every(6, "sliding_attention")
        return [*earlier, "full_attention"]

    @property
    def own_caches(self) -> int:
        """So many of the first layers have keys and values of their own."""
        return max(self.num_hidden_layers - self.num_kv_shared_layers, 0)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if set(self.types[: self.own_caches]) != set(self.types) and self.num_kv_shared_layers:
            raise ValueError('"num_kv_shared_layers" leaves a type of layer with no cache to share')
        if not set(self.types) <= set(self.rope_parameters or _GEMMA4_ROPES):
            raise ValueError('"rope_parameters" lacks a type of layer')
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise ValueError('"vocab_size_per_layer_input" is not "vocab_size"')
        return self

    def sizes_of(self, index: int) -> _Gemma4Layer:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(index, _Gemma4Layer())
        if self.types[index] != "full_attention":
            return _Gemma4Layer()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _Gemma4Layer(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)


def gemma4(given: Mapping[str, Any]) -> dict[str, Any]:
    stated = _Gemma4.model_validate(given)
    last_of_type: dict[str, int] = {}
    by_layer = []
    for index, layer_type in enumerate(stated.types):
        own = stated.sizes_of(index).model_dump(exclude_none=True)
        own["rope_parameters"] = (stated.rope_parameters or _GEMMA4_ROPES)[layer_type]
        own["attention_k_eq_v"] = stated.attention_k_eq_v and layer_type == "full_attention"
        if index < stated.own_caches or not stated.num_kv_shared_layers:
            last_of_type[layer_type] = index
        else:
            own["cache_of"] = last_of_type[layer_type]
            if stated.use_double_wide_mlp:
                own["intermediate_size"] = 2 * stated.intermediate_size
        by_layer.append(own)
    return {"layer_types": stated.types, BY_LAYER: by_layer}
