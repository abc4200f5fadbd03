"""Tiny bundles that have a task, as a release wrote them, and what they answered then.

    python -m tests.support.stored_tasks

That adds those that tests/stored/format-N lacks, for the format that this checkout writes.
"""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import inlay
from inlay.load.pytorch.child.torchvision_import import import_torchvision
from tests.support import published_models as models
from tests.support import tiny, tiny_whisper
from tests.support.stored_bundles import STORED

TEXT = "Paris and the river in London"
TAGS = models.labels("O", "B-LOC", "I-LOC")
# A short transcript, so that none of its tokens is a near tie that another processor could settle the other way.
FEW_WORDS = {"suppressed": tiny_whisper.NO_LETTERS, "d_model": 32, "max_target_positions": 24}
# How each bundle's model is written, and the item that it is asked about.
TASKS = {
    "text-embedding": (models.sentence_transformer, TEXT),
    "token-classification": (lambda folder: models.bert(folder, "BertForTokenClassification", **TAGS), TEXT),
    "image-classification": (lambda folder: models.vision_model("vit", folder), models.photo(0)),
    "object-detection": (lambda folder: models.vision_model("detr", folder), models.photo(0)),
    "speech": (lambda folder: tiny_whisper.write_model(folder, **FEW_WORDS), tiny_whisper.babble(2)),
}
# Decoders with two masks and two RoPEs, and with learned positions.
SMALL = {"vocab_size": 258, "tie_word_embeddings": False}
NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
DECODERS = {
    "gemma3": tiny.config("gemma3_text", head_dim=16, sliding_window=9, sliding_window_pattern=2, **SMALL, **NARROW),
    "gpt2": tiny.config("gpt2", n_embd=32, n_inner=32, n_head=2, **SMALL),
}
DECODER_OPTIONS = {"backend": "gpu", "context_length": 48, "prefill_length": 8, "draft_length": 4}
TASKS |= {name: (functools.partial(tiny.write_model, settings=each), TEXT) for name, each in DECODERS.items()}


def answer(bundle):
    if bundle.name in DECODERS:  # The bias fixes the tokens, so that the guesses come true and no near tie matters.
        with inlay.Session(bundle, on="cpu", drafts=True) as session:
            generation = session.complete(TEXT, max_tokens=10, logit_bias={97: 100}, logprobs=True)
            return {"text": "".join(generation), "logprobs": [each["logprob"] for each in generation.logprobs]}
    with inlay.Session(bundle, on="cpu") as session:
        return session.predict(TASKS[bundle.name][1])


def main():
    import_torchvision()
    for name, (write_model, _) in TASKS.items():
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch).resolve()
            write_model(folder / "model")
            bundle = Path(
                models.build(folder / "model", folder / name, **(DECODER_OPTIONS if name in DECODERS else {})).output
            )
            version = json.loads((bundle / "inlay.json").read_text())["format"]
            if (stored := STORED / f"format-{version}/tasks" / name).exists():
                continue
            for path in (bundle / "inlay.json", bundle / "recipe.toml"):
                path.write_text(path.read_text().replace(str(folder), "/models"))
            shutil.copytree(bundle, stored)
            stored.with_suffix(".json").write_text(json.dumps(answer(stored)))


if __name__ == "__main__":
    main()
