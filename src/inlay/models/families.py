"""The model families. Each states only how it differs from Llama, in its blocks and its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.block import Block
from inlay.models.blocks.mlp import GatedMlp

_ATTENTION = ("q", "k", "v", "o")


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    blocks: tuple[Block, ...] = (SelfAttention(), GatedMlp())  # of each layer
    # What `transformers` assumes when config.json is silent, where that differs from Llama.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # Projections that always have a bias, and the settings that give others one.
    biased: tuple[str, ...] = ()
    bias_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Other settings that the family reads, beyond those that every family does.
    settings: tuple[str, ...] = ()
    partial_rotary: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)


_WINDOW_BY_LAYER = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")

LLAMA = Family(
    "llama", "LlamaForCausalLM", bias_settings={"attention_bias": _ATTENTION, "mlp_bias": ("gate", "up", "down")}
)
MISTRAL = Family(
    "mistral",
    "MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    settings=("sliding_window",),
)
QWEN2 = Family(
    "qwen2",
    "Qwen2ForCausalLM",
    defaults={
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "use_sliding_window": False,
        "max_window_layers": 28,
    },
    biased=("q", "k", "v"),
    settings=_WINDOW_BY_LAYER,
)
QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults={**QWEN2.defaults, "head_dim": 128},
    biased=(),
    bias_settings={"attention_bias": _ATTENTION},
    blocks=(SelfAttention(qk_norm=True), GatedMlp()),
)
PHI3 = Family(
    "phi3",
    "Phi3ForCausalLM",
    defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    settings=("sliding_window",),
    blocks=(SelfAttention(fused=True), GatedMlp(fused=True)),
    partial_rotary=True,
    rope_aliases={"su": "longrope", "yarn": "longrope"},
)

FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, PHI3)}
