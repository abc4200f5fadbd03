"""Tiny configs of every family of language models, and of every RoPE scaling."""

import numpy as np

from tests.support import tiny
from tests.support.language_models import CONTEXT

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def longrope(pairs, kind="longrope"):
    return {
        "type": kind,
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


# One of each form of graph.
COMPILED = {
    "llama3 tied": tiny.config("llama", rope_scaling=LLAMA3, tie_word_embeddings=True, rope_theta=500.0),
    "llama biased": tiny.config("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=6),
    "mistral window": tiny.config("mistral", sliding_window=11, head_dim=32, num_key_value_heads=1),
    "qwen2 yarn": tiny.config("qwen2", rope_scaling=YARN, sliding_window=4, use_sliding_window=False),
    "qwen3": tiny.config("qwen3", head_dim=24, rms_norm_eps=1e-2),
    "phi3 partial long": tiny.config(
        "phi3", partial_rotary_factor=0.75, rope_scaling=longrope(6), original_max_position_embeddings=32
    ),
}
# Their windows are longer than the first positions, and shorter than the last.
NEWER = {
    "gemma2": tiny.config(
        "gemma2",
        head_dim=16,
        query_pre_attn_scalar=6,
        sliding_window=21,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=6.0,
    ),
    "gemma3": tiny.config(
        "gemma3_text",
        head_dim=32,
        query_pre_attn_scalar=20,
        sliding_window=21,
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "smollm3": tiny.config("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=21),
    "granite": tiny.config(
        "granite", attention_multiplier=0.1, embedding_multiplier=4.0, residual_multiplier=0.6, logits_scaling=2.0
    ),
    "granite4": tiny.config(
        "granitemoehybrid",
        position_embedding_type="rope",
        rope_theta=500.0,
        attention_multiplier=0.1,
        embedding_multiplier=4.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        num_experts_per_tok=0,
        init_method="mup",
        normalization_function="rmsnorm",
    ),
    "gpt2": tiny.config("gpt2"),
}
COMPILED |= NEWER
COMPILED["granite4 no positions"] = NEWER["granite4"] | {"position_embedding_type": "nope"}
HYBRIDS = {name: tiny.config(name) for name in ("lfm2", "qwen3_5_text", "gemma4_text")}
COMPILED |= HYBRIDS
FLOAT_ONLY = {
    "lfm2 biased and untied": tiny.config("lfm2", conv_bias=True, conv_L_cache=4, tie_word_embeddings=False),
    "qwen3_5 biased and tied": tiny.config(
        "qwen3_5_text", attention_bias=True, tie_word_embeddings=True, linear_num_key_heads=4, rms_norm_eps=1e-2
    ),
    "gemma4 keys as values": tiny.config(
        "gemma4_text",
        attention_k_eq_v=True,
        attention_bias=True,
        num_global_key_value_heads=1,
        num_kv_shared_layers=0,
        hidden_size_per_layer_input=0,
    ),
    "llama": tiny.config("llama"),
    "linear": tiny.config("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "dynamic": tiny.config("llama", rope_scaling={"type": "dynamic", "factor": 3.0}),
    "rope_parameters": tiny.config("llama", rope_parameters={**LLAMA3, "rope_theta": 77.0}),
    "mistral no window": tiny.config("mistral", sliding_window=None),
    "yarn tuned": tiny.config(
        "qwen2", rope_scaling={**YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}
    ),
    "yarn mscale": tiny.config("qwen3", rope_scaling={**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}),
    "qwen2 window from a layer": tiny.config("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3 layer types": tiny.config(
        "qwen3",
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=9,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "gemma2 as it comes": tiny.config("gemma2", head_dim=16, num_hidden_layers=3, sliding_window=9),
    "gemma3 as it comes": tiny.config("gemma3_text", head_dim=16, num_hidden_layers=7, sliding_window=9),
    "smollm3 listed": tiny.config("smollm3", num_hidden_layers=3, no_rope_layers=[0, 1, 0]),
    "granite as it comes": tiny.config("granite"),
    "granite4 as it comes": without(tiny.config("granitemoehybrid"), "shared_intermediate_size"),
    "granite4 null positions": NEWER["granite4"] | {"position_embedding_type": None},
    "granite4 biased and tied": NEWER["granite4"] | {"attention_bias": True, "tie_word_embeddings": True},
    "granite4 newer layer types": NEWER["granite4"] | {"layer_types": ["full_attention", "attention"]},
    "granite4 block types": without(NEWER["granite4"], "layer_types") | {"layers_block_type": ["full_attention"] * 2},
    "gpt2 unscaled": tiny.config("gpt2", scale_attn_weights=False, layer_norm_epsilon=0.1),
    "phi3 window": tiny.config("phi3", sliding_window=13),
    "phi3 short": tiny.config("phi3", rope_scaling=longrope(8), original_max_position_embeddings=CONTEXT),
    "phi3 su": tiny.config("phi3", rope_scaling=longrope(8, "su"), original_max_position_embeddings=32),
}
