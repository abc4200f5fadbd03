"""A language model's logits from a bundle, the float model and `transformers`, and how far apart they are."""

import numpy as np
import pytest

from inlay.load.models.llm import open_llm
from inlay.models.reference import FloatModel
from inlay.tasklib.decoders.scoring import compare
from inlay.tasklib.generation.sequence import TokenSequence
from tests.support.language_models import CONTEXT, load_model, random_tokens


def mixed_logits(model, tokens):
    """Every position's logits: a prompt that ends inside a window, decoding, then prefill from an odd start."""
    sequence = TokenSequence(model)
    first = list(sequence.prefill(tokens[:19], every_position=True))
    decoded = [sequence.decode(token) for token in tokens[19:24]]
    return np.concatenate([*first, *decoded, *sequence.prefill(tokens[24:], every_position=True)]).astype(np.float32)


def bundle_logits(folder, tokens, on="cpu"):
    return mixed_logits(load_model(folder, on), tokens)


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


TOKENS = random_tokens(CONTEXT)


def float_logits(folder):
    return np.array(list(FloatModel(open_llm(folder).weights()).logits([TOKENS])))
