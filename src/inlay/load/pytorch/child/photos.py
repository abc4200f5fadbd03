"""Hold Inlay's reading of a model's image preprocessing to its library's own code."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.models.image_processors import from_transformers
from inlay.load.models.stated_images import SET_IMAGES, StatedImages
from inlay.load.pytorch.child.to_onnx import TorchTensors
from inlay.load.pytorch.messages import OWN_FILES_ONLY, PIXELS, Request

# Inlay's pixels and the library's may differ on average by so many levels of 255.
_MOST_LEVELS_APART = 1.0


def stated_images(request: Request) -> StatedImages:
    import transformers  # A model of timm's does not need it.

    processor = transformers.AutoImageProcessor.from_pretrained(request.path, backend="pil", **OWN_FILES_ONLY)
    stated = from_transformers(processor.to_dict(), request.name)  # The dict has the defaults of its class.
    channels = 3
    if np.shape(getattr(processor, "image_mean", ())) == (1,):
        channels = 1

    def preprocess(photo: Image.Image) -> torch.Tensor:
        pixels: torch.Tensor = processor(photo, return_tensors="pt")["pixel_values"][0]
        return pixels

    check_preprocessing(request.name, stated, channels, preprocess)
    return stated


def check_preprocessing(
    name: str, stated: StatedImages, channels: int, library: Callable[[Image.Image], torch.Tensor]
) -> None:
    """The installed library may be a later one than those whose classes Inlay knows."""
    noise = np.random.default_rng(0).integers(0, 256, (24, 24, 3), np.uint8)
    patches = Image.fromarray(noise)
    one_level = stated.how.scale / np.mean(stated.how.std)
    for height, width in ((389, 517), (451, 300)):
        photo = patches.resize((width, height), Image.Resampling.BILINEAR)
        if channels != 3:
            photo = photo.convert("L")
        expected = library(photo).numpy()
        shape = (len(expected), *stated.sizes.of((height, width)))
        actual = stated.how.array(photo, TensorSpec(PIXELS, "float32", shape))
        if actual.shape != expected.shape or np.abs(actual - expected).mean() > _MOST_LEVELS_APART * one_level:
            raise InputError(f"{name} preprocesses its images in a way that Inlay cannot read from it.", SET_IMAGES)


def example_photos(name: str, channels: int, size: tuple[int, int] | None) -> list[TorchTensors]:
    if size is None:
        raise InputError(f"{name} does not say how large its images are.", f"add --shape {PIXELS}=1,3,HEIGHT,WIDTH")
    random = torch.Generator().manual_seed(0)
    return [{PIXELS: torch.randn(1, channels, *size, generator=random)} for _ in range(2)]
