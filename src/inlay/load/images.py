"""Turn image files into samples."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec

IMAGE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_Positive = Annotated[FiniteFloat, Field(gt=0)]


class Preprocessing(BaseModel):
    """(pixel * scale - mean) / std. The defaults are ImageNet's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    resize: Literal["crop", "stretch"] = "crop"
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: _Positive = 1 / 255
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | FiniteFloat = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] | _Positive = (0.229, 0.224, 0.225)

    def fits(self, spec: TensorSpec) -> bool:
        return spec.dtype in ("float32", "uint8") and _channel_axis(spec) is not None

    def describe(self, spec: TensorSpec) -> str:
        _, colours, height, width = _sizes(spec)
        how = "scaled and cropped at the centre" if self.resize == "crop" else "stretched"
        pixels = f"{self.channels.upper() if colours == 3 else 'grey'}, {how} to {width}x{height}"
        mean, std = (", ".join(f"{number:g}" for number in _for(colours, each)) for each in (self.mean, self.std))
        return pixels + ("" if spec.dtype == "uint8" else f", times {self.scale:.4g}, less ({mean}), over ({std})")


def read_images(
    files: Sequence[Path], spec: TensorSpec, how: Preprocessing
) -> tuple[int, Callable[[], Iterator[dict[str, Array]]]]:
    """The number of samples, and a way to read them. A last batch is filled up from the first images."""
    batch, colours, height, width = _sizes(spec)
    count = -(-len(files) // batch)

    def sample(first: int) -> Array:
        chosen = (files[index % len(files)] for index in range(first, first + batch))
        array = np.stack([_pixels(file, colours, (width, height), how) for file in chosen])
        if spec.dtype != "uint8":
            array = (array * np.float32(how.scale) - _for(colours, how.mean)) / _for(colours, how.std)
        array = array.transpose(0, 3, 1, 2) if _channel_axis(spec) == -3 else array
        return np.ascontiguousarray(array if len(spec.shape or ()) == 4 else array[0], spec.dtype)

    return count, lambda: ({spec.name: sample(index * batch)} for index in range(count))


def _channel_axis(spec: TensorSpec) -> int | None:
    shape = spec.shape or ()
    fitting = (axis for count in (3, 1) for axis in (-3, -1) if len(shape) in (3, 4) and shape[axis] == count)
    return next(fitting, None)


def _sizes(spec: TensorSpec) -> tuple[int, int, int, int]:
    """Batch, colours, height and width."""
    batch, a, b, c = [1, *(size or 1 for size in spec.shape or ())][-4:]
    return (batch, a, b, c) if _channel_axis(spec) == -3 else (batch, c, a, b)


def _for(colours: int, numbers: Sequence[float] | float) -> Array:
    array = np.atleast_1d(np.asarray(numbers, np.float32))
    return array if colours == 3 else array.mean(keepdims=True)


def _pixels(file: Path, colours: int, size: tuple[int, int], how: Preprocessing) -> Array:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_FORMATS) as opened:
                image = ImageOps.exif_transpose(opened)
                if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGB" if colours == 3 else "L")
    except Exception as error:  # The decoders' errors have no common base.
        raise InputError(
            f"{file} cannot be read as an image ({str(error)[:120]}).", "move it out of the folder"
        ) from None
    smooth = Image.Resampling.BILINEAR
    image = ImageOps.fit(image, size, smooth) if how.resize == "crop" else image.resize(size, smooth)
    array = np.asarray(image).reshape(size[1], size[0], colours)
    return array[..., ::-1] if how.channels == "bgr" else array
