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

    # This is a pattern for what may stand before a name.
    prefixes: str = r"model\."
    embedding: str = "embed_tokens"
    # A family with a table of learned positions has no RoPE.
    positions: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    # Older checkpoints saved what follows from the config.
    unused: str = r".*rotary_emb\.inv_freq"
    # If this is set, a layer's matrices are [inputs, outputs].
    transposed: bool = False


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    # These are the blocks of a layer whose type is "full_attention" or "sliding_attention".
    blocks: tuple[Block, ...] = (SelfAttention(), GatedMlp())
    # These are the blocks of each other type that the "layer_types" of config.json may list.
    other_layer_types: Mapping[str, tuple[Block, ...]] = field(default_factory=dict)
    names: Names = Names()
    # A multimodal model's config.json describes its decoder in this section.
    text_section: str | None = None
    # This is what `transformers` assumes when config.json is silent, where that differs from Llama.
    defaults: Mapping[str, object] = field(default_factory=dict)
    # These lead from the family's name for a setting to Llama's.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Its checkpoints have these settings, and `transformers` reads them never, or only for parts that Inlay refuses.
    ignored: tuple[str, ...] = ()
    # Every layer is of this type where config.json lists no "layer_types".
    default_layer_type: str | None = None
    layer_type_aliases: Mapping[str, str] = field(default_factory=dict)
    # These projections always have a bias, and these settings give others one.
    biased: tuple[str, ...] = ()
    bias_settings: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The family and its blocks read these settings, beyond those that every family does.
    settings: tuple[str, ...] = ()
    # config.json may call the MLP's activation by any of these names.
    activation_names: tuple[str, ...] = ("silu", "swish")
    partial_rotary: bool = False
    rope_aliases: Mapping[str, str] = field(default_factory=dict)
    # If this is set, the embeddings are multiplied by the root of the hidden size.
    scales_embeddings: bool = False
    # This is added to every stored scale of a norm.
    norm_offset: float = 0.0
    # A LayerNorm centres its input and has a bias, where an RMS norm does neither.
    has_layer_norms: bool = False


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
    blocks=(SelfAttention(fused_module="self_attn.qkv_proj"), GatedMlp(fused_module="mlp.gate_up_proj")),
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
    # The MLP is saved as the shared expert of a mixture of experts, even where it is the only one.
    blocks=(
        SelfAttention(),
        GatedMlp(fused_module="shared_mlp.input_linear", writer_module="shared_mlp.output_linear"),
    ),
    defaults={
        **GRANITE.defaults,
        "intermediate_size": 1024,
        "num_local_experts": 8,
        "position_embedding_type": None,
        # This shows that a layer of the type "linear_attention" is a Mamba layer here.
        "mamba_d_state": 256,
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
