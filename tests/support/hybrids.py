"""Tiny LFM2, Qwen3.5 and Gemma 4 models. Their tensors are spelled out apart from the product's own names."""

import numpy as np

LFM2 = {
    "layer_types": ["conv", "full_attention", "conv"],
    "num_hidden_layers": 3,
    "block_auto_adjust_ff_dim": False,
    "rope_theta": 500.0,
}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 24,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 21,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 264,
    "final_logit_softcapping": 6.0,
}
SETTINGS = {"lfm2": LFM2, "qwen3_5_text": QWEN3_5, "gemma4_text": GEMMA4}


class _Tensors(dict):
    def __init__(self, random):
        self.random = random
        self.prefix = "model."

    def put(self, name, tensor):
        self[self.prefix + name] = tensor

    def linear(self, name, outputs, inputs, biased=False):
        self.put(f"{name}.weight", self.random.normal(0, inputs**-0.5, (outputs, inputs)))
        if biased:
            self.put(f"{name}.bias", self.random.normal(0, 0.3, outputs))

    def norms(self, size, *names, around=1.0):
        for name in names:
            self.put(f"{name}.weight", around + self.random.uniform(-0.5, 0.5, size))


def tensors(settings, random):
    made = _Tensors(random)
    family, hidden, vocabulary = settings["model_type"], settings["hidden_size"], settings["vocab_size"]
    made.put("embed_tokens.weight", random.normal(0, 3 * hidden**-0.5, (vocabulary, hidden)))
    if not settings.get("tie_word_embeddings", family != "qwen3_5_text"):
        made["lm_head.weight"] = random.normal(0, 3 * hidden**-0.5, (vocabulary, hidden))
    made.norms(hidden, "embedding_norm" if family == "lfm2" else "norm", around=float(family != "qwen3_5_text"))
    size = settings.get("hidden_size_per_layer_input")
    if size:
        layers = settings["num_hidden_layers"]
        made["model.embed_tokens.weight"] /= 3
        made.put("embed_tokens_per_layer.weight", random.normal(0, size**-0.5, (vocabulary, layers * size)))
        made.linear("per_layer_model_projection", layers * size, hidden)
        made.norms(size, "per_layer_projection_norm")

    add_layer = {"lfm2": _lfm2_layer, "qwen3_5_text": _qwen3_5_layer, "gemma4_text": _gemma4_layer}[family]
    for index, layer_type in enumerate(settings["layer_types"]):
        made.prefix = f"model.layers.{index}."
        add_layer(made, settings, index, layer_type)
    return dict(made)


def _mlp(made, hidden, inner, names=("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")):
    gate, up, down = names
    made.linear(gate, inner, hidden)
    made.linear(up, inner, hidden)
    made.linear(down, hidden, inner)


def _lfm2_layer(made, settings, index, layer_type):
    hidden, biased = settings["hidden_size"], settings.get("conv_bias")
    made.norms(hidden, "operator_norm", "ffn_norm")
    _mlp(made, hidden, settings["intermediate_size"], [f"feed_forward.w{number}" for number in (1, 3, 2)])
    if layer_type == "conv":
        made.linear("conv.in_proj", 3 * hidden, hidden, biased)
        made.linear("conv.out_proj", hidden, hidden, biased)
        made.put("conv.conv.weight", made.random.normal(0, 0.4, (hidden, 1, settings.get("conv_L_cache", 3))))
        if biased:
            made.put("conv.conv.bias", made.random.normal(0, 0.3, hidden))
        return
    size = hidden // settings["num_attention_heads"]
    keys = size * settings["num_key_value_heads"]
    for name, outputs in (("q", hidden), ("k", keys), ("v", keys), ("out", hidden)):
        made.linear(f"self_attn.{name}_proj", outputs, hidden)
    made.norms(size, "self_attn.q_layernorm", "self_attn.k_layernorm")


def _qwen3_5_layer(made, settings, index, layer_type):
    hidden, random = settings["hidden_size"], made.random
    made.norms(hidden, "input_layernorm", "post_attention_layernorm", around=0)
    _mlp(made, hidden, settings["intermediate_size"])
    if layer_type == "full_attention":
        size, biased = settings["head_dim"], settings.get("attention_bias")
        queries, keys = size * settings["num_attention_heads"], size * settings["num_key_value_heads"]
        for name, outputs in (("q", 2 * queries), ("k", keys), ("v", keys)):
            made.linear(f"self_attn.{name}_proj", outputs, hidden, biased)
        made.linear("self_attn.o_proj", hidden, queries, biased)
        made.norms(size, "self_attn.q_norm", "self_attn.k_norm", around=0)
        return
    heads = settings["linear_num_value_heads"]
    values = heads * settings["linear_value_head_dim"]
    channels = 2 * settings["linear_num_key_heads"] * settings["linear_key_head_dim"] + values
    for name, outputs in (("qkv", channels), ("z", values), ("b", heads), ("a", heads)):
        made.linear(f"linear_attn.in_proj_{name}", outputs, hidden)
    made.linear("linear_attn.out_proj", hidden, values)
    made.put("linear_attn.conv1d.weight", random.normal(0, 0.5, (channels, 1, 4)))
    # The heads remember from a few tokens to some hundreds. The slowest has the highest speed and the least step.
    made.put("linear_attn.A_log", np.linspace(-1, 4, heads))
    made.put("linear_attn.dt_bias", np.linspace(0, -10, heads))
    made.norms(settings["linear_value_head_dim"], "linear_attn.norm")


def _gemma4_layer(made, settings, index, layer_type):
    hidden, biased = settings["hidden_size"], settings.get("attention_bias")
    is_full = layer_type == "full_attention"
    borrows = index >= settings["num_hidden_layers"] - settings["num_kv_shared_layers"]
    keys_are_values = is_full and settings.get("attention_k_eq_v")
    size = settings["global_head_dim" if is_full else "head_dim"]
    queries = size * settings["num_attention_heads"]
    keys = size * settings["num_global_key_value_heads" if keys_are_values else "num_key_value_heads"]

    made.norms(hidden, "input_layernorm", "post_attention_layernorm")
    made.norms(hidden, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    made.put("layer_scalar", made.random.uniform(0.3, 0.9, 1))
    _mlp(made, hidden, settings["intermediate_size"] * (2 if borrows and settings["use_double_wide_mlp"] else 1))
    made.linear("self_attn.q_proj", queries, hidden, biased)
    made.linear("self_attn.o_proj", hidden, queries, biased)
    made.norms(size, "self_attn.q_norm")
    # As in the published files, a layer that borrows its cache has these all the same.
    made.linear("self_attn.k_proj", keys, hidden, biased)
    made.norms(size, "self_attn.k_norm")
    # Attention has no scale of its own.
    made[f"{made.prefix}self_attn.k_norm.weight"] *= size**-0.5
    if not keys_are_values:
        made.linear("self_attn.v_proj", keys, hidden, biased)
    row_size = settings["hidden_size_per_layer_input"]
    if row_size:
        made.linear("per_layer_input_gate", row_size, hidden)
        made.linear("per_layer_projection", hidden, row_size)
        made.norms(hidden, "post_per_layer_input_norm")
