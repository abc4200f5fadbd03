"""What several test files need."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest

import inlay
from inlay.backends.qnn import provider
from inlay.backends.registry import loader_for, toolchain_for
from inlay.backends.tflite_runtimes.session import has_tflm
from inlay.bundle.folder import Bundle
from inlay.tasklib.chat.runner import static_model
from inlay.tasklib.decoders.scoring import compare
from inlay.tasklib.decoders.verify import load_for_scoring
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.generation.settings import settings_of
from inlay.tflite.schema import has_litert

CONTEXT, PREFILL = 64, 8
MOST_STEPS = 8  # of 8 bits, between TensorFlow Lite Micro and LiteRT
INLAY = (sys.executable, "-m", "inlay")

needs_emulator = pytest.mark.skipif(not provider.has_emulator(), reason="the HTP emulator runs only on x86-64 Linux")
needs_micro = pytest.mark.skipif(not has_litert(), reason='needs the "micro" extra')
needs_tflm = pytest.mark.skipif(not has_tflm(), reason="TensorFlow Lite Micro has wheels only for x86-64 Linux")


def build(model, output, **options):
    defaults = {"target": "snapdragon-x-elite", "context_length": CONTEXT, "prefill_length": PREFILL, "draft_length": 0}
    return inlay.build(model, output=output, **{**defaults, **options})


def cli(*arguments, **options):
    done = subprocess.run([*INLAY, *map(str, arguments)], capture_output=True, **options)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()  # text mode would change a model's "\r"
    return done


def cli_json(*arguments, status=0):
    done = cli(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def random_tokens(count, seed=1):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def mixed_logits(model, tokens):
    """Every position's logits: a prompt that ends inside a window, decoding, then prefill from an odd start."""
    sequence = TokenSequence(model)
    first = list(sequence.prefill(tokens[:19], every_position=True))
    decoded = [sequence.decode(token) for token in tokens[19:24]]
    return np.concatenate([*first, *decoded, *sequence.prefill(tokens[24:], every_position=True)]).astype(np.float32)


def load_model(folder, on="cpu"):
    bundle = Bundle.open(folder)
    return static_model(settings_of(bundle), load_for_scoring(loader_for(bundle), on))


def bundle_logits(folder, tokens, on="cpu"):
    return mixed_logits(load_model(folder, on), tokens)


def rules_of(target):
    return toolchain_for(target).rules


def transformers_logits(folder, tokens):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def transformers_mixed_logits(folder, tokens):
    """What `mixed_logits` should give. With LongRoPE, its first 24 positions are those of a text that ends there."""
    return np.concatenate([transformers_logits(folder, tokens[:24]), transformers_logits(folder, tokens)[24:]])


def mean_kl(ours, expected):
    return np.mean([compare(*pair, 0)[0] for pair in zip(ours, expected, strict=True)])


def worst_sqnr(ours, expected):
    """In dB, of the position that is furthest off, so that a fault at one position cannot hide in the mean."""
    return float(np.min(10 * np.log10((expected**2).sum(-1) / ((ours - expected) ** 2 + 1e-30).sum(-1))))
