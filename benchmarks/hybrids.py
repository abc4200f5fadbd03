"""Train a small LFM2, Qwen3.5 and Gemma 4 with loud tokens, and hold their bundles to `transformers`.

python benchmarks/hybrids.py WORK TEXT [FAMILY...] [--steps N] [--target CHIP] [--precision P] [--emulator]

No published weights of these families can be fetched everywhere, and random ones have gates and decays that no real
model has. TEXT is WikiText-2's validation text. Its start is held out, and the rest trains the tokenizer and the
models, which are kept in WORK. Each bundle is built with no calibration text, as a user's would be.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import tokenizers

import inlay
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.tasklib.decoders.corpus import read_plain_text
from inlay.tasklib.decoders.scoring import compare
from inlay.tasklib.decoders.verify import load_for_scoring
from inlay.tasklib.generation.loading import static_model
from inlay.tasklib.generation.sequence import StaticModel, TokenSequence
from inlay.tasklib.generation.settings import settings_of
from measure import in_child_process
from zoo_text import import_transformers

TOKENS = 1024
STEPS = 400
EMULATED_TOKENS = 160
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


def train(family: str, text: str, folder: Path, steps: int) -> None:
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
    for step in range(steps):
        share = min((step + 1) / _WARM_UP_STEPS, 0.5 + 0.5 * math.cos(math.pi * step / steps))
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


def trained_model(family: str, text_file: Path, work: Path, steps: int = STEPS) -> Path:
    """The model's folder. It is trained only if it is not there."""
    folder = work / f"{family}-{steps}"
    if not (folder / "model.safetensors").exists():
        in_child_process(train, family, read_plain_text(text_file)[HELD_OUT_CHARACTERS:], folder, steps)
    return folder


def library_logits(folder: Path, tokens: list[int]) -> tuple[np.ndarray, float]:
    """The logits, and how many times the median token's peak the loudest token has, in the layer where that is most."""
    import torch

    model = import_transformers().AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.inference_mode():
        outputs = model(torch.tensor([tokens]), use_cache=False, output_hidden_states=True)
    peaks = [stream[0].abs().amax(dim=1) for stream in outputs.hidden_states]
    return outputs.logits[0].numpy(), max(float(each.max() / each.median()) for each in peaks)


def bundle_logits(model: StaticModel, tokens: list[int], prefilled: int, decoded: int) -> np.ndarray:
    """Every position's logits, from turns of so many prefilled tokens and so many decoded ones."""
    sequence = TokenSequence(model)
    rows = []
    while sequence.length < len(tokens):
        rows += sequence.prefill(tokens[sequence.length :][:prefilled], every_position=True)
        rows += [sequence.decode(token) for token in tokens[sequence.length :][:decoded]]
    return np.concatenate(rows)


def report(folder: Path, text: str, bundle_folder: Path, arguments: argparse.Namespace) -> None:
    tokens = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids[: TOKENS + 1]
    following = tokens[1:]
    tokens = tokens[:-1]
    expected, loudness = in_child_process(library_logits, folder, tokens)
    built = inlay.build(
        folder, target=arguments.target, precision=arguments.precision, context_length=TOKENS, output=bundle_folder
    )
    losses = [compare(row, row, token).loss for row, token in zip(expected, following, strict=True)]
    print(
        f"{folder.name}: perplexity {math.exp(np.mean(losses)):.0f}, loudest token {loudness:,.0f} times the median; "
        f"{built.verdict}, KL {built.kl:.4f} on the built-in text, {built.placement.cpu_nodes} nodes on the CPU"
    )
    bundle = Bundle.open(bundle_folder)
    # A turn's prompt ends inside a window, so padding meets every state.
    runs = [
        ("cpu", "prefill", TOKENS, TOKENS, 0),
        ("cpu", "decode", TOKENS, 0, TOKENS),
        ("cpu", "turns", TOKENS, 75, 9),
    ]
    if arguments.emulator:
        runs += [(place, "turns", EMULATED_TOKENS, 75, 5) for place in ("cpu", "emulator")]
    for place, name, count, prefilled, decoded in runs:
        model = static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), place))
        logits = bundle_logits(model, tokens[:count], prefilled, decoded)
        kls = np.array([compare(*position).kl for position in zip(logits, expected, following, strict=False)])
        quarters = ", ".join(f"{quarter.mean():.4f}" for quarter in np.split(kls, 4))
        print(f"  {name}, {count:,} tokens, {place}: KL {kls.mean():.4f}; by quarter {quarters}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("families", nargs="*", help=", ".join(FAMILIES))
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--target", default="snapdragon-x-elite")
    parser.add_argument("--precision", default="w8a16")
    parser.add_argument("--emulator", action="store_true")
    arguments = parser.parse_args()
    held_out = read_plain_text(arguments.text)[:HELD_OUT_CHARACTERS]
    for family in arguments.families or FAMILIES:
        folder = trained_model(family, arguments.text, arguments.work, arguments.steps)
        report(folder, held_out, arguments.work / "bundle", arguments)


if __name__ == "__main__":
    main()
