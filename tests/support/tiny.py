"""Tiny random models in the `transformers` folder format, made with NumPy alone."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from inlay.models.families import FAMILIES
from tests.support import hybrids

BOS, EOS = 256, 257
TEMPLATE = (
    "{% for message in messages %}<s>{{ 'u' if message['role'] == 'user' else 'a' }}:"
    "{{ message['content'] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
SIZES = {
    "vocab_size": 264,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}


GPT2_NAMES = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


def config(model_type="llama", **settings):
    sizes = SIZES
    if model_type == "gpt2":
        sizes = {GPT2_NAMES.get(key, key): size for key, size in SIZES.items() if key != "num_key_value_heads"}
    if model_type == "granitemoehybrid":
        # The class defaults to experts and Mamba layers. Its MLP's size is not "intermediate_size".
        layer_types = ["attention"] * settings.get("num_hidden_layers", SIZES["num_hidden_layers"])
        sizes = {**SIZES, "shared_intermediate_size": 160, "num_local_experts": 0, "layer_types": layer_types}
        sizes["mamba_n_heads"] = 4  # `transformers` checks it against the hidden size, even with no Mamba layer.
    return {
        "model_type": model_type,
        "architectures": [FAMILIES[model_type].architecture],
        **sizes,
        **hybrids.SETTINGS.get(model_type, {}),
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": EOS,
        **settings,
    }


def gpt2_tensors(settings, random):
    hidden, inner = settings["n_embd"], settings["n_inner"]
    made = {
        "wte.weight": random.normal(0.1, 0.6, (settings["vocab_size"], hidden)),
        "wpe.weight": random.normal(0.1, 0.6, (settings["n_positions"], hidden)),
    }
    if not settings.get("tie_word_embeddings", True):
        made["lm_head.weight"] = random.normal(0, 0.3, made["wte.weight"].shape)
    shapes = {"attn.c_attn": (hidden, 3 * hidden), "attn.c_proj": (hidden, hidden)}
    shapes |= {"mlp.c_fc": (hidden, inner), "mlp.c_proj": (inner, hidden)}
    for layer in range(settings["n_layer"]):
        for name, shape in shapes.items():
            made[f"h.{layer}.{name}.weight"] = random.normal(0, shape[0] ** -0.5, shape)
            made[f"h.{layer}.{name}.bias"] = random.normal(0.05, 0.1, shape[1])
    for name in ("ln_f", *(f"h.{layer}.ln_{n}" for layer in range(settings["n_layer"]) for n in (1, 2))):
        made |= {f"{name}.weight": random.uniform(0.5, 1.5, hidden), f"{name}.bias": random.normal(0, 0.1, hidden)}
    return made


def tensors(settings, seed=0):
    """Spelled out apart from the product's own table of names, and large enough that every weight matters."""
    random = np.random.default_rng(seed)
    if settings["model_type"] == "gpt2":
        return gpt2_tensors(settings, random)
    if settings["model_type"] in hybrids.SETTINGS:
        return hybrids.tensors(settings, random)
    family, hidden, inner = settings["model_type"], settings["hidden_size"], settings["intermediate_size"]
    size = settings.get("head_dim", 128 if family == "qwen3" else hidden // settings["num_attention_heads"])
    queries, keys = settings["num_attention_heads"] * size, settings["num_key_value_heads"] * size
    shapes = {"self_attn.o_proj": (hidden, queries), "mlp.down_proj": (hidden, inner)}
    if family == "phi3":
        shapes |= {"self_attn.qkv_proj": (queries + 2 * keys, hidden), "mlp.gate_up_proj": (2 * inner, hidden)}
    else:
        shapes |= {f"self_attn.{name}_proj": (n, hidden) for name, n in (("q", queries), ("k", keys), ("v", keys))}
        shapes |= {"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden)}
    if family == "granitemoehybrid":
        shared = settings.get("shared_intermediate_size", 1024)
        shapes = {name: shape for name, shape in shapes.items() if name.startswith("self_attn")}
        shapes |= {"shared_mlp.input_linear": (2 * shared, hidden), "shared_mlp.output_linear": (hidden, shared)}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    is_gemma = family.startswith("gemma")
    if is_gemma:
        norms |= {"pre_feedforward_layernorm": hidden, "post_feedforward_layernorm": hidden}
    if family in ("qwen3", "gemma3_text"):
        norms |= {"self_attn.q_norm": size, "self_attn.k_norm": size}

    def matrix(outputs, inputs):
        return random.normal(0, inputs**-0.5, (outputs, inputs))

    made = {
        "model.embed_tokens.weight": 3 * matrix(settings["vocab_size"], hidden),
        "model.norm.weight": random.uniform(0.5, 1.5, hidden),
    }
    if not settings.get("tie_word_embeddings", is_gemma or family == "smollm3"):
        made["lm_head.weight"] = 3 * matrix(settings["vocab_size"], hidden)
    for layer in range(settings["num_hidden_layers"]):
        for name, shape in shapes.items():
            made[f"model.layers.{layer}.{name}.weight"] = matrix(*shape)
            setting = "attention_bias" if name.startswith("self_attn") else "mlp_bias"
            if settings.get(setting) or (family == "qwen2" and name[-7:] in (".q_proj", ".k_proj", ".v_proj")):
                made[f"model.layers.{layer}.{name}.bias"] = random.normal(0, 0.3, shape[0])
        for name, length in norms.items():
            made[f"model.layers.{layer}.{name}.weight"] = random.uniform(0.5, 1.5, length)
    return {name: each - (is_gemma and "norm" in name) for name, each in made.items()}


def write_model(folder, settings=None, *, dtype="fp32", shards=1, change=None, seed=0):
    settings = settings or config()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    made = tensors(settings, seed)
    if change:
        change(made)
    names = ["model.safetensors"] if shards == 1 else [f"model-{i + 1}-of-{shards}.safetensors" for i in range(shards)]
    weight_map = {name: names[index % shards] for index, name in enumerate(made)}
    for shard in names:
        content = {name: made[name].astype(DTYPES[dtype]) for name in made if weight_map[name] == shard}
        save_file(content, folder / shard, metadata={"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, *, opens_with_bos=False, **definition):
    """One token a byte, and two special tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    shifted = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte if byte in printable else 256 + shifted.index(byte)): byte for byte in range(256)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    marked = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    opening = {
        "type": "TemplateProcessing",
        "single": marked,
        "pair": [*marked, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": BOS, "content": "<s>", **flags}, {"id": EOS, "content": "</s>", **flags}],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": opening if opens_with_bos else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {**vocab, "<s>": BOS, "</s>": EOS}, "merges": []},
        **definition,
    }
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    if definition:  # A class would put its own parts in the place of these.
        settings["tokenizer_class"] = "TokenizersBackend"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": TEMPLATE}))
    return folder
