"""Export well-known models to ONNX as their users would, and make samples for them.

Each gets NAME.onnx, NAME.calibration.npz and NAME.test.npz, whose sources do not overlap. The sentences are those that
Inlay verifies language models on.
"""

import re
import shutil
from importlib import resources
from pathlib import Path

import huggingface_hub
import numpy as np
from PIL import Image

from inlay.load.pytorch.child.torchvision_import import import_torchvision
from inlay.load.samples.dataset import spread
from measure import in_child_process

COUNTS = {"calibration": 16, "test": 4}
MINILM = "Xenova/all-MiniLM-L6-v2"


def exported(name: str, folder: Path, photos: Path) -> Path:
    """`name` is MiniLM's, or an image classifier's on the hub."""
    path = folder / f"{Path(name).name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        in_child_process(_export, name, path, photos)
    return path


def shape_options(model: Path) -> list[str]:
    """The options of `inlay build` that fix this model's shapes."""
    if model.stem == Path(MINILM).name:
        return ["--shape", "batch_size=1", "--shape", "sequence_length=128"]
    return []


def _export(name: str, path: Path, photos: Path) -> None:
    import_torchvision()
    import torch
    import transformers

    if name == MINILM:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        options = {"padding": "max_length", "max_length": 128, "truncation": True, "return_tensors": "np"}
        for split, texts in _passages().items():
            _save(path, split, tokenizer(texts, **options))
        shutil.copyfile(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"), path)
        return

    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    for split, count in COUNTS.items():
        files = spread(sorted((photos / split).iterdir()), count)
        samples = processor([Image.open(file).convert("RGB") for file in files], return_tensors="np")
        _save(path, split, samples)
    model = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    example = (torch.from_numpy(samples["pixel_values"][:1]),)
    torch.onnx.export(model, example, path, input_names=["pixel_values"], output_names=["logits"], dynamo=True)


def _save(path: Path, split: str, arrays: dict[str, np.ndarray]) -> None:
    np.savez(path.with_suffix(f".{split}.npz"), **{name: array[:, None] for name, array in arrays.items()})


def _passages() -> dict[str, list[str]]:
    text = resources.files("inlay.tasklib.decoders").joinpath("texts/verification.txt").read_text(encoding="utf-8")
    sentences = re.split(r"(?<=[.?!])\s+", text)
    half = len(sentences) // 2
    halves = {"calibration": sentences[:half], "test": sentences[half:]}
    return {split: _passages_of(halves[split], count) for split, count in COUNTS.items()}


def _passages_of(sentences: list[str], count: int) -> list[str]:
    """Passages of one to four sentences, so that the padding varies."""
    found = []
    for index in range(count):
        start = index * len(sentences) // count
        length = 1 + index % 4
        found.append(" ".join(sentences[start : start + length]))
    return found
