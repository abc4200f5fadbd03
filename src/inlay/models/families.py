"""The model families. Each states only how it differs from Llama, in its blocks and its config.json."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from inlay.models import dialects
from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.attention_variants import GatedAttention, NormedAttention
from inlay.models.blocks.block import Block
from inlay.models.blocks.convolution import GatedConvolution
from inlay.models.blocks.delta_net import GatedDeltaNet
from inlay.models.blocks.mlp import GatedMlp, PlainMlp
from inlay.models.blocks.token_gate import TokenGate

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
    # Each layer may have a number by which it multiplies the stream.
    stream_gain: str | None = None
    # Older checkpoints saved what follows from the config.
    unused: str = r".*rotary_emb\.inv_freq"
    # These tensors see photos, and are no part of the decoder.
    encoder: str = "(?!)"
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
    # This works out the settings that follow from others.
    dialect: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None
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
    # Releases of `transformers` differ in what stands before the tower's names, in an adapter too.
    names=Names(
        prefixes=r"(model\.|language_model\.|vision_tower\.|vision_model\.)+",
        encoder=r"(embeddings|encoder|post_layernorm|head|multi_modal_projector)\..*",
    ),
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

IDEFICS3 = replace(
    LLAMA,
    model_type="idefics3",
    architecture="Idefics3ForConditionalGeneration",
    text_section="text_config",
    names=Names(prefixes=r"(model\.|text_model\.)+", encoder=r"(vision_model|connector)\..*"),
    # These are left from training.
    ignored=("perceiver_config", "pixel_shuffle_factor", "neftune_noise_alpha"),
    dialect=dialects.llama_within,
)
SMOLVLM = replace(IDEFICS3, model_type="smolvlm", architecture="SmolVLMForConditionalGeneration")

_LFM2_MLP = GatedMlp(
    norm_module="ffn_norm", gate_module="feed_forward.w1", up_module="feed_forward.w3", writer_module="feed_forward.w2"
)
_LFM2_ATTENTION = SelfAttention(
    norm_module="operator_norm",
    writer_module="self_attn.out_proj",
    qk_norm=True,
    head_norm_module="self_attn.{}_layernorm",
)
LFM2 = Family(
    "lfm2",
    "Lfm2ForCausalLM",
    blocks=(_LFM2_ATTENTION, _LFM2_MLP),
    other_layer_types={"conv": (GatedConvolution(norm_module="operator_norm"), _LFM2_MLP)},
    names=Names(final_norm="embedding_norm"),
    defaults={
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
        "conv_bias": False,
    },
    aliases={"norm_eps": "rms_norm_eps"},
    ignored=(
        *("block_dim", "block_norm_eps", "block_use_swiglu", "conv_dim", "conv_dim_out", "num_heads", "use_pos_enc"),
        *("block_mlp_init_scale", "block_out_init_scale", "block_use_xavier_init", "conv_use_xavier_init"),
    ),
    dialect=dialects.lfm2,
    bias_settings={"conv_bias": (*GatedConvolution.readers, GatedConvolution.writer)},
    settings=(
        *("layer_types", "full_attn_idxs", "conv_L_cache", "tie_embedding"),
        *("block_ff_dim", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    ),
)

_DELTA_NET_DEFAULTS = {
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
}
QWEN3_5 = Family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    blocks=(GatedAttention(qk_norm=True), GatedMlp()),
    other_layer_types={"linear_attention": (GatedDeltaNet(), GatedMlp())},
    # The layers for multi-token prediction only make guesses.
    names=Names(prefixes=r"(model\.|language_model\.)+", unused=r"(visual|mtp)\..*"),
    defaults={
        **_DELTA_NET_DEFAULTS,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    },
    ignored=("mlp_only_layers", "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
    dialect=dialects.qwen3_5,
    bias_settings={"attention_bias": (*_ATTENTION, "mix_gate")},
    settings=("layer_types", "full_attention_interval", "attn_output_gate", "output_gate_type", *_DELTA_NET_DEFAULTS),
    partial_rotary=True,
    norm_offset=1.0,
)
QWEN3_5_WITH_VISION = replace(
    QWEN3_5, model_type="qwen3_5", architecture="Qwen3_5ForConditionalGeneration", text_section="text_config"
)

GEMMA4 = Family(
    "gemma4_text",
    "Gemma4ForCausalLM",
    blocks=(NormedAttention(post_norm_module="post_attention_layernorm"), _GEMMA_MLP, TokenGate()),
    names=Names(
        prefixes=r"(model\.|language_model\.)+",
        stream_gain="layer_scalar",
        unused=r"(vision_tower|audio_tower|embed_vision|embed_audio)\..*",
    ),
    defaults={
        "vocab_size": 262144,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "attention_multiplier": 1.0,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
    },
    aliases={"hidden_activation": "hidden_act"},
    ignored=("hidden_act", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
    dialect=dialects.gemma4,
    bias_settings={"attention_bias": _ATTENTION},
    settings=(
        *("sliding_window", "layer_types", "final_logit_softcapping", "use_bidirectional_attention"),
        *("per_layer_config", "global_head_dim", "num_global_key_value_heads", "attention_k_eq_v"),
        *("num_kv_shared_layers", "use_double_wide_mlp", "hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts"),
    ),
    activation_names=_TANH_GELU,
    scales_embeddings=True,
)
GEMMA4_WITH_OTHER_SENSES = replace(
    GEMMA4, model_type="gemma4", architecture="Gemma4ForConditionalGeneration", text_section="text_config"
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
        IDEFICS3,
        SMOLVLM,
        LFM2,
        QWEN3_5,
        QWEN3_5_WITH_VISION,
        GEMMA4,
        GEMMA4_WITH_OTHER_SENSES,
    )
}
