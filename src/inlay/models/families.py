"""The model families. Each states only how it differs from Llama, in its blocks and its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.block import Block
from inlay.models.blocks.mlp import GatedMlp, PlainMlp

_ATTENTION = ("q", "k", "v", "o")
_MLP = ("gate", "up", "down")


@dataclass(frozen=True)
class Names:
    """Where a checkpoint keeps things."""

    prefixes: str = r"model\."  # a pattern for what may stand before a name
    embedding: str = "embed_tokens"
    positions: str | None = None  # a table of learned positions, in the place of RoPE
    layers: str = "layers"
    final_norm: str = "norm"
    # Older checkpoints saved what follows from the config.
    unused: str = r".*rotary_emb\.inv_freq"
    transposed: bool = False  # A layer's matrices are [inputs, outputs].


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    blocks: tuple[Block, ...] = (SelfAttention(), GatedMlp())  # of each layer
    names: Names = Names()
    text_section: str | None = None  # where a multimodal model's config.json describes its decoder
    # What `transformers` assumes when config.json is silent, where that differs from Llama.
    defaults: Mapping[str, object] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # from the family's name for a setting to Llama's
    # Settings that its checkpoints have, and that `transformers` reads never, or only for parts that Inlay refuses.
    ignored: tuple[str, ...] = ()
    default_layer_type: str | None = None  # Every layer is of this type where config.json lists no "layer_types".
    layer_type_aliases: Mapping[str, str] = field(default_factory=dict)
    # Projections that always have a bias, and the settings that give others one.
    biased: tuple[str, ...] = ()
    bias_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Other settings that the family reads, beyond those that every family does.
    settings: tuple[str, ...] = ()
    activation_names: tuple[str, ...] = ("silu", "swish")  # what config.json may call that of its MLP
    partial_rotary: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    scales_embeddings: bool = False  # by the root of the hidden size
    norm_offset: float = 0.0  # is added to every stored scale of a norm
    has_layer_norms: bool = False  # which centre their input and have a bias, where an RMS norm does neither


@dataclass(frozen=True, kw_only=True)
class _SharedMlp(GatedMlp):
    """A gated MLP that is saved as the shared expert of a mixture of experts, even where it is the only one."""

    def modules(self) -> dict[str, tuple[str, ...]]:
        return {"shared_mlp.input_linear": self.readers, "shared_mlp.output_linear": (self.writer,)}


_WINDOW_BY_LAYER = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")

LLAMA = Family("llama", "LlamaForCausalLM", bias_settings={"attention_bias": _ATTENTION, "mlp_bias": _MLP})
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
    blocks=(SelfAttention(fused_module="self_attn.qkv_proj"), GatedMlp(fused=True)),
    partial_rotary=True,
    rope_aliases={"su": "longrope", "yarn": "longrope"},
)

_GEMMA_ATTENTION = SelfAttention(post_norm_module="post_attention_layernorm")
_GEMMA_MLP = GatedMlp(norm_module="pre_feedforward_layernorm", post_norm_module="post_feedforward_layernorm", gelu=True)
_GEMMA_SETTINGS = ("sliding_window", "layer_types", "query_pre_attn_scalar", "final_logit_softcapping")
_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    blocks=(_GEMMA_ATTENTION, _GEMMA_MLP),
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    aliases={"hidden_activation": "hidden_act"},
    ignored=("hidden_act", "sliding_window_size"),
    bias_settings={"attention_bias": _ATTENTION},
    settings=(*_GEMMA_SETTINGS, "attn_logit_softcapping"),
    activation_names=_TANH_GELU,
    scales_embeddings=True,
    norm_offset=1.0,
)
GEMMA3 = replace(
    GEMMA2,
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    blocks=(replace(_GEMMA_ATTENTION, qk_norm=True), _GEMMA_MLP),
    defaults={
        **_GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    settings=(*_GEMMA_SETTINGS, "sliding_window_pattern", "rope_local_base_freq"),
)
GEMMA3_WITH_VISION = replace(
    GEMMA3,
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    text_section="text_config",
    names=Names(prefixes=r"(model\.|language_model\.)+", unused=r"(vision_tower|multi_modal_projector)\..*"),
)
SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
    },
    ignored=("max_window_layers",),
    settings=("sliding_window", "use_sliding_window", "layer_types", "no_rope_layers", "no_rope_layer_interval"),
)
GRANITE = replace(
    LLAMA,
    model_type="granite",
    architecture="GraniteForCausalLM",
    defaults={"attention_multiplier": 1.0},
    settings=("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
)
# Granite 4's dense models share a class with its hybrids and mixtures of experts, and the class defaults to both.
GRANITE4 = replace(
    GRANITE,
    model_type="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    blocks=(SelfAttention(), _SharedMlp()),
    defaults={
        **GRANITE.defaults,
        "intermediate_size": 1024,
        "num_local_experts": 8,
        "position_embedding_type": None,
        "mamba_d_state": 256,  # It shows that a layer of the type "linear_attention" is a Mamba layer here.
    },
    aliases={"shared_intermediate_size": "intermediate_size", "layers_block_type": "layer_types"},
    ignored=(
        *("init_method", "normalization_function"),
        # Only the routed experts read these. Their size is "intermediate_size".
        *("intermediate_size", "num_experts_per_tok", "output_router_logits", "router_aux_loss_coef"),
        # Only Mamba layers read these.
        *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
        *("mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),
    ),
    default_layer_type="mamba",
    layer_type_aliases={"attention": "full_attention"},
    bias_settings={"attention_bias": _ATTENTION},
    settings=(*GRANITE.settings, "layer_types", "num_local_experts", "position_embedding_type"),
)
GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    blocks=(
        SelfAttention(norm_module="ln_1", fused_module="attn.c_attn", writer_module="attn.c_proj"),
        PlainMlp(norm_module="ln_2"),
    ),
    names=Names(r"transformer\.", "wte", "wpe", "h", "ln_f", unused=r".*\.attn\.(masked_)?bias", transposed=True),
    defaults={
        "intermediate_size": None,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    },
    aliases={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    },
    ignored=(
        *("n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "task_specific_params"),
        *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    ),
    biased=(*_ATTENTION, "up", "down"),
    settings=("scale_attn_weights",),
    activation_names=_TANH_GELU,
    has_layer_norms=True,
)

FAMILIES = {
    family.model_type: family
    for family in (
        LLAMA,
        MISTRAL,
        QWEN2,
        QWEN3,
        PHI3,
        GEMMA2,
        GEMMA3,
        GEMMA3_WITH_VISION,
        SMOLLM3,
        GRANITE,
        GRANITE4,
        GPT2,
    )
}
