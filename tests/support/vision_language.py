"""Tiny SmolVLM and Gemma 3 models that see photos, made with NumPy alone."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from tests.support import tiny

TILE = 32
ROWS = 4
WIDTH = 48
_TOWER = {
    "hidden_size": WIDTH,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": TILE,
    "patch_size": 8,
}
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'][0] }}:"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{% if part['type'] == 'image' %}MARKER{% else %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
_PLACES = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
VOCABULARY = 272
ROW_TOKEN = 258


def photo(seed, size=(90, 50)):
    """It is smooth, so that it is still itself once it is resized."""
    colours = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(colours).resize(size, Image.Resampling.BICUBIC)


def write_smolvlm(folder, model_type="idefics3", **processor):
    text = tiny.config(vocab_size=VOCABULARY, max_position_embeddings=512)
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[model_type]
    config = {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "image_token_id": ROW_TOKEN,
        "scale_factor": 2,
        "text_config": text,
        "vision_config": _TOWER,
    }
    random = np.random.default_rng(0)
    made = {key.replace("model.", "model.text_model."): each for key, each in tiny.tensors(text).items()}
    made |= _tower("model.vision_model", random)
    # As in the published model, a photo's rows are far larger than a token's.
    made["model.connector.modality_projection.proj.weight"] = random.normal(0, 0.2, (text["hidden_size"], 4 * WIDTH))
    images = {
        "image_processor_type": f"{name}ImageProcessor",
        "size": {"longest_edge": 3 * TILE},
        "max_image_size": {"longest_edge": TILE},
        **processor,
    }
    tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_PLACES]
    # SmolVLM's own class marks photos up alike, and needs one more package for its videos.
    processing = {"processor_class": "Idefics3Processor", "image_seq_len": ROWS}
    return _write(folder, config, made, images, processing, tokens, "<image>", {})


def write_gemma3(folder):
    text = tiny.config(
        "gemma3_text",
        vocab_size=VOCABULARY,
        head_dim=16,
        query_pre_attn_scalar=16,
        sliding_window=21,
        sliding_window_pattern=2,
    )
    config = {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "image_token_index": ROW_TOKEN,
        "boi_token_index": ROW_TOKEN + 1,
        "eoi_token_index": ROW_TOKEN + 2,
        "mm_tokens_per_image": ROWS,
        "text_config": text,
        "vision_config": _TOWER | {"vision_use_head": False},
    }
    random = np.random.default_rng(0)
    made = {f"language_model.{key}": each for key, each in tiny.tensors(text).items()}
    made |= _tower("vision_tower.vision_model", random)
    made["multi_modal_projector.mm_soft_emb_norm.weight"] = random.uniform(-0.5, 0.5, WIDTH)
    made["multi_modal_projector.mm_input_projection_weight"] = random.normal(0, 0.3, (WIDTH, text["hidden_size"]))
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": TILE, "width": TILE}}
    named = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    processing = {"processor_class": "Gemma3Processor", "image_seq_length": ROWS}
    return _write(folder, config, made, images, processing, list(named.values()), "<start_of_image>", named)


def _tower(prefix, random):
    inner = _TOWER["intermediate_size"]
    shapes = {"embeddings.patch_embedding": (WIDTH, 3, 8, 8), "post_layernorm": (WIDTH,)}
    for layer in ("encoder.layers.0", "encoder.layers.1"):
        shapes |= {f"{layer}.self_attn.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
        shapes |= {f"{layer}.mlp.fc1": (inner, WIDTH), f"{layer}.mlp.fc2": (WIDTH, inner)}
        shapes |= {f"{layer}.layer_norm{number}": (WIDTH,) for number in (1, 2)}
    made = {f"{prefix}.embeddings.position_embedding.weight": random.normal(0, 0.3, (16, WIDTH))}
    for module, shape in shapes.items():
        weight = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        if len(shape) == 1:
            weight = random.uniform(0.5, 1.5, shape)
        made |= {f"{prefix}.{module}.weight": weight, f"{prefix}.{module}.bias": random.normal(0, 0.1, shape[0])}
    return made


def _write(folder, config, made, images, processing, tokens, marker, named_tokens):
    tiny.write_tokenizer(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for number, text in enumerate(tokens, ROW_TOKEN):
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": number, "content": text})
        tokenizer["model"]["vocab"][text] = number
    template = _TEMPLATE.replace("MARKER", marker)
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | named_tokens | {"chat_template": template}
    documents = {
        "config": config,
        "tokenizer": tokenizer,
        "tokenizer_config": settings,
        "chat_template": {"chat_template": template},
        "preprocessor_config": images,
        "processor_config": processing,
    }
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    save_file(
        {name: each.astype(np.float32) for name, each in made.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return folder
