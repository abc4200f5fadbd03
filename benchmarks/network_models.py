"""Export four well-known models as their users would, and make samples for them.

python benchmarks/network_models.py FOLDER [NAME...] [--exporter dynamo|torchscript] [--photos DIR]

Each model gets NAME.onnx, NAME.calibration.npz and NAME.test.npz, whose sources do not overlap. The photographs are
scikit-image's, the sentences are those that Inlay verifies language models on, and espeak-ng speaks them.
With --photos, the photographs are instead those in that folder's "calibration" and "test".
"""

import argparse
import io
import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import huggingface_hub
import numpy as np
from PIL import Image

from inlay.load.pytorch.child.torchvision_import import import_torchvision

CALIBRATION = 16
TEST = 4
SHAPES = {"minilm": ["batch_size=1", "sequence_length=128"]}
PHOTOGRAPHS = {
    "calibration": [
        "astronaut.png",
        "coffee.png",
        "rocket.jpg",
        "ihc.png",
        "brick.png",
        "coins.png",
        "grass.png",
        "retina.jpg",
    ],
    "test": ["chelsea.png", "motorcycle_left.png", "camera.png", "hubble_deep_field.jpg"],
}


def shape_options(model: Path) -> list[str]:
    """The options of `inlay build` that fix this model's shapes."""
    options = []
    for shape in SHAPES.get(model.stem, []):
        options += ["--shape", shape]
    return options


def passages() -> dict[str, list[str]]:
    text = resources.files("inlay.tasklib.decoders").joinpath("texts/verification.txt").read_text(encoding="utf-8")
    sentences = re.split(r"(?<=[.?!])\s+", text)
    half = len(sentences) // 2
    return {"calibration": _passages_of(sentences[:half], CALIBRATION), "test": _passages_of(sentences[half:], TEST)}


def _passages_of(sentences: list[str], count: int) -> list[str]:
    """Passages of one to four sentences, so that the padding varies."""
    found = []
    for index in range(count):
        start = index * len(sentences) // count
        length = 1 + index % 4
        found.append(" ".join(sentences[start : start + length]))
    return found


def crops(photos: Path | None = None) -> dict[str, list[Image.Image]]:
    found = {}
    if photos:
        for split in PHOTOGRAPHS:
            files = sorted((photos / split).iterdir())
            found[split] = [Image.open(file).convert("RGB") for file in files]
        return found
    random = np.random.default_rng(0)
    for split, count in (("calibration", CALIBRATION), ("test", TEST)):
        found[split] = []
        for index in range(count):
            name = PHOTOGRAPHS[split][index % len(PHOTOGRAPHS[split])]
            image = Image.open(str(resources.files("skimage") / "data" / name)).convert("RGB")
            side = int(min(image.size) * random.uniform(0.6, 1))
            left = int(random.integers(image.width - side + 1))
            top = int(random.integers(image.height - side + 1))
            found[split].append(image.crop((left, top, left + side, top + side)))
    return found


def spoken(text: str, voice: str) -> np.ndarray:
    from scipy import signal
    from scipy.io import wavfile

    speech = subprocess.run(
        ["espeak-ng", "-v", voice, "--stdout"], input=text.encode(), capture_output=True, check=True
    )
    rate, wave = wavfile.read(io.BytesIO(speech.stdout))
    return signal.resample_poly(wave / 32768, 16000, rate).astype(np.float32)


def save(path: Path, samples: dict[str, dict[str, np.ndarray]]) -> None:
    for split, arrays in samples.items():
        np.savez(path.with_suffix(f".{split}.npz"), **{name: array[:, None] for name, array in arrays.items()})


def export(module, path: Path, samples: dict[str, dict[str, np.ndarray]], output: str, exporter: str) -> None:
    import torch

    save(path, samples)
    ((name, array),) = samples["test"].items()
    example = (torch.from_numpy(array[:1]),)
    torch.onnx.export(
        module.eval(), example, path, input_names=[name], output_names=[output], dynamo=exporter == "dynamo"
    )


def minilm(path: Path, _options: argparse.Namespace) -> None:
    import transformers

    name = "Xenova/all-MiniLM-L6-v2"
    shutil.copyfile(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"), path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"padding": "max_length", "max_length": 128, "truncation": True, "return_tensors": "np"}
    save(path, {split: dict(tokenizer(texts, **options)) for split, texts in passages().items()})


def classifier(name: str):
    def write(path: Path, options: argparse.Namespace) -> None:
        import transformers

        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        samples = {}
        for split, images in crops(options.photos).items():
            samples[split] = dict(processor(images, return_tensors="np"))
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        export(model, path, samples, "logits", options.exporter)

    return write


def resnet18(path: Path) -> None:
    """timm's weights, in the same network as `transformers` builds it."""
    import safetensors.torch
    import transformers

    import_torchvision()
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2] * 4, "layer_type": "basic", "num_labels": 1000}
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    renames = {
        r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
        r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
        r"(conv|bn)(\d)": lambda match: f"layer.{int(match[2]) - 1}.{match[1]}",
        r"downsample.0": "shortcut.conv",
        r"downsample.1": "shortcut.bn",
        r"\bconv\b": "convolution",
        r"\bbn\b": "normalization",
        r"^fc": "classifier.1",
    }
    weights = safetensors.torch.load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for old, new in renames.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    model.load_state_dict(weights)
    processor = transformers.AutoImageProcessor.from_pretrained("microsoft/resnet-50", backend="pil")
    samples = {split: dict(processor(images, return_tensors="np")) for split, images in crops().items()}
    export(model, path, samples, "logits", "dynamo")


def whisper(path: Path, options: argparse.Namespace) -> None:
    import transformers

    name = "openai/whisper-tiny"
    voices = ("en-us", "en-gb+f3", "en-gb-scotland", "en-us+f2")
    features = transformers.AutoFeatureExtractor.from_pretrained(name)
    samples = {}
    for split, texts in passages().items():
        waves = [spoken(text, voices[index // 2 % 4]) for index, text in enumerate(texts)]
        samples[split] = dict(features(waves, sampling_rate=16000, return_tensors="np"))
    encoder = transformers.WhisperModel.from_pretrained(name).encoder
    export(encoder, path, samples, "last_hidden_state", options.exporter)


MODELS = {
    "minilm": minilm,
    "resnet50": classifier("microsoft/resnet-50"),
    "vit": classifier("google/vit-base-patch16-224"),
    "whisper": whisper,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--exporter", choices=("dynamo", "torchscript"), default="dynamo")
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--photos", type=Path)
    arguments = parser.parse_args()
    import_torchvision()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        path = arguments.folder / f"{name}.onnx"
        if not path.exists():
            MODELS[name](path, arguments)


if __name__ == "__main__":
    main()
