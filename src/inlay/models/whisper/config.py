"""The sizes of a Whisper model, and the weights that follow from them."""

import math
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

_MOST_LAYERS = 128


class WhisperConfig(BaseModel):
    """The fields of `config.json`. Those that a file leaves out are as `transformers` takes them."""

    model_config = ConfigDict(frozen=True)

    vocab_size: PositiveInt = 51865
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt = 384
    encoder_layers: PositiveInt = Field(4, le=_MOST_LAYERS)
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: PositiveInt = Field(4, le=_MOST_LAYERS)
    decoder_attention_heads: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1536
    max_source_positions: int = Field(1500, ge=100)
    max_target_positions: int = Field(448, ge=16)
    activation_function: Literal["gelu"] = "gelu"
    scale_embedding: Literal[False] = False
    tie_word_embeddings: bool = True

    @model_validator(mode="after")
    def _heads_divide(self) -> Self:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError('the attention heads do not divide "d_model"')
        return self

    @property
    def context_length(self) -> int:
        """Whisper keeps half of its positions for the text of earlier windows, which Inlay does not give it."""
        return self.max_target_positions // 2

    @property
    def decoder_head_size(self) -> int:
        return self.d_model // self.decoder_attention_heads

    @property
    def weight_count(self) -> int:
        return sum(math.prod(shape) for shape in self.weight_shapes().values())

    def attention_modules(self) -> list[str]:
        modules = []
        for layer in range(self.encoder_layers):
            modules.append(f"encoder.layers.{layer}.self_attn")
        for layer in range(self.decoder_layers):
            modules.append(f"decoder.layers.{layer}.self_attn")
            modules.append(f"decoder.layers.{layer}.encoder_attn")
        return modules

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights' shapes, by their names in a checkpoint, without the leading "model."."""
        width = self.d_model
        biased: dict[str, tuple[int, ...]] = {
            "encoder.conv1": (width, self.num_mel_bins, 3),
            "encoder.conv2": (width, width, 3),
            "encoder.layer_norm": (width,),
            "decoder.layer_norm": (width,),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "encoder.embed_positions.weight": (self.max_source_positions, width),
            "decoder.embed_positions.weight": (self.max_target_positions, width),
            "decoder.embed_tokens.weight": (self.vocab_size, width),
        }
        for module in self.attention_modules():
            layer = module.rpartition(".")[0]
            inner = self.encoder_ffn_dim if module.startswith("encoder") else self.decoder_ffn_dim
            for name in ("q", "v", "out"):
                biased[f"{module}.{name}_proj"] = (width, width)
            biased[f"{module}_layer_norm"] = (width,)
            biased[f"{layer}.final_layer_norm"] = (width,)
            biased[f"{layer}.fc1"] = (inner, width)
            biased[f"{layer}.fc2"] = (width, inner)
            shapes[f"{module}.k_proj.weight"] = (width, width)
        for module, shape in biased.items():
            shapes[f"{module}.weight"] = shape
            shapes[f"{module}.bias"] = shape[:1]
        if not self.tie_word_embeddings:
            shapes["proj_out.weight"] = (self.vocab_size, width)
        return shapes
