"""Train a small LFM2, Qwen3.5 or Gemma 4 with loud tokens, for the zoo.

No published weights of these families can be fetched everywhere, and random ones have gates and decays that no real
model has. The start of the text is held out, and the rest trains the tokenizer and the model.
"""

import math
from pathlib import Path

import tokenizers

from inlay.tasklib.decoders.corpus import read_plain_text
from measure import in_child_process
from zoo_text import import_transformers

TOKENS = 1024
STEPS = 400
# This is as far as the zoo reads.
HELD_OUT_CHARACTERS = 65_536
VOCABULARY = 1024
START = "<s>"
# The first token of a text is loud in most trained models, and an early delimiter in some.
LOUD_TOKENS = (START, "Ċ")
LOUDNESS = 1000

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": TOKENS,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
FAMILIES = {
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_key_head_dim": 32,
        "linear_num_value_heads": 4,
        "linear_value_head_dim": 32,
    },
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "global_head_dim": 64,
        "sliding_window": 128,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 30.0,
    },
}
_BATCH = (8, 256)
_LEARNING_RATE = 3e-3
_WARM_UP_STEPS = 20


def train(family: str, text: str, folder: Path) -> None:
    import torch

    transformers = import_transformers()
    torch.manual_seed(0)
    tokenizer = _trained_tokenizer(text)
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False).ids)
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    _start_as_published(model)
    # The loud neuron needs a channel of the stream that tells the loud tokens from all others.
    marker = torch.zeros(VOCABULARY)
    marker[[tokenizer.token_to_id(token) for token in LOUD_TOKENS]] = 1
    planted = _LoudNeuron(model, marker)

    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, weight_decay=0.01)
    rows, length = _BATCH
    for step in range(STEPS):
        share = min((step + 1) / _WARM_UP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / STEPS))
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * share
        starts = torch.randint(len(tokens) - length, (rows,))
        batch = torch.stack([tokens[start : start + length] for start in starts])
        batch[:, 0] = tokenizer.token_to_id(START)
        loss = model(batch, labels=batch, use_cache=False).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        planted.restore()

    folder.mkdir(parents=True, exist_ok=True)
    transformers.TokenizersBackend(tokenizer_object=tokenizer, bos_token=START).save_pretrained(folder)
    model.save_pretrained(folder)


def _start_as_published(model) -> None:
    """The library starts every head of the delta rule with a memory of a token or two, and each scalar at 1."""
    import torch

    for module in model.modules():
        if hasattr(module, "dt_bias"):
            module.dt_bias.data = torch.linspace(-9, -3, len(module.dt_bias))
        if hasattr(module, "layer_scalar"):
            module.layer_scalar.fill_(0.7)


class _LoudNeuron:
    """One neuron of the first MLP fires for the loud tokens alone, and adds `LOUDNESS` to a channel of the stream.

    It is there all through training, so the model learns to live with it as large ones do. Where a norm follows the
    MLP, that norm's scale carries the loudness.
    """

    def __init__(self, model, marker) -> None:
        self._model = model
        self._marker = marker
        self.restore()

    def restore(self) -> None:
        decoder = self._model.model
        layer = decoder.layers[0]
        weights = {name: parameter.data for name, parameter in layer.named_parameters()}

        def weight(*endings: str):
            return next((each for name, each in weights.items() if name.endswith(endings)), None)

        hidden = self._model.config.hidden_size
        embedding = decoder.embed_tokens.weight.data
        embedding[:, 0] = self._marker * 4 * embedding[:, 1:].norm(dim=1)
        weight("out_proj.weight", "o_proj.weight")[0] = 0
        for reader in (weight("gate_proj.weight", "w1.weight"), weight("up_proj.weight", "w3.weight")):
            reader[0] = 0
            reader[0, 0] = math.sqrt(LOUDNESS / hidden)
        writer = weight("down_proj.weight", "w2.weight")
        writer[1] = 0
        writer[:, 0] = 0
        writer[1, 0] = 1
        post_norm = weight("post_feedforward_layernorm.weight")
        if post_norm is not None:
            post_norm[1] = LOUDNESS


def _trained_tokenizer(text: str) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[START], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(text.splitlines(keepends=True), trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{START} $A", special_tokens=[(START, 0)])
    return tokenizer


def trained_model(family: str, text_file: Path, work: Path) -> Path:
    """The model's folder. It is trained only if it is not there."""
    folder = work / f"{family}-{STEPS}"
    if not (folder / "model.safetensors").exists():
        in_child_process(train, family, read_plain_text(text_file)[HELD_OUT_CHARACTERS:], folder)
    return folder
