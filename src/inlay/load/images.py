"""Turn image files into samples."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec

# PostScript and Windows metafiles are programs, and Pillow knows the others only by their headers.
_NOT_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_NEVER_IMAGES = (".npy", ".npz", ".raw", ".pb", ".txt", ".csv", ".json", ".xml")
_WHITE_LEVELS = (1, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_TIFF_SAMPLE_FORMAT = 339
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


def is_image(path: Path) -> bool:
    """By its suffix, so that a damaged image is reported and not passed over, or else by its content."""
    if path.suffix.lower() in _NEVER_IMAGES:
        return False
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind in _formats() or kind == "MPO":
        return True
    with contextlib.suppress(InputError), _opened(path):
        return True
    return False


class Images:
    """Image files as the samples of one input. A last batch is filled up from the first images."""

    def __init__(self, files: Sequence[Path], spec: TensorSpec, how: Preprocessing) -> None:
        self._files = files
        self._spec = spec
        self._how = how
        self.count = -(-len(files) // _sizes(spec)[0])
        peaks: dict[str, float] = {}
        with_frames = []
        for file in files:
            with _opened(file) as image:
                if image.mode in ("F", "I"):
                    peaks[image.mode] = max(peaks.get(image.mode, 0), _deep_pixels(image).max())
                if getattr(image, "is_animated", False) and image.format != "MPO":  # which holds a photo's preview
                    with_frames.append(file.name)
        # Such files do not say which value is white, so the brightest of them all decides.
        self._white = {
            mode: next((each for each in _WHITE_LEVELS if peak <= 1.05 * each), peak) for mode, peak in peaks.items()
        }
        self.notes = [
            f"In the {'float' if mode == 'F' else '32-bit'} images, {white:,} was taken for white."
            for mode, white in self._white.items()
        ]
        if with_frames:
            self.notes.append(f"Only the first frame was read of {with_frames[0]}, and of any other with several.")

    def read(self) -> Iterator[dict[str, Array]]:
        spec = self._spec
        how = self._how
        batch, colours, height, width = _sizes(spec)
        for first in range(0, len(self._files), batch):
            chosen = (self._files[index % len(self._files)] for index in range(first, first + batch))
            array = np.stack([self._pixels(file, colours, (width, height)) for file in chosen])
            if spec.dtype != "uint8":
                array = (array * np.float32(how.scale) - _for(colours, how.mean)) / _for(colours, how.std)
            array = array.transpose(0, 3, 1, 2) if _channel_axis(spec) == -3 else array
            yield {spec.name: np.ascontiguousarray(array if len(spec.shape or ()) == 4 else array[0], spec.dtype)}

    def _pixels(self, file: Path, colours: int, size: tuple[int, int]) -> Array:
        with _opened(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            eight_bits: Image.Image = image
            if image.mode.startswith(("I", "F")):  # Pillow would clip them to 8 bits, not scale them.
                levels = _deep_pixels(image) * (255 / self._white.get(image.mode, 2**16 - 1))
                eight_bits = Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8))
            plain = eight_bits.convert("RGB" if colours == 3 else "L")
        smooth = Image.Resampling.BILINEAR
        plain = ImageOps.fit(plain, size, smooth) if self._how.resize == "crop" else plain.resize(size, smooth)
        array = np.asarray(plain).reshape(size[1], size[0], colours)
        return array[..., ::-1] if self._how.channels == "bgr" else array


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


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_OPENED]


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_formats()) as image:
                yield image
    except Exception as error:  # The decoders' errors have no common base.
        raise InputError(
            f"{file} cannot be read as an image ({str(error)[:120]}).",
            "leave it out, or save its pixels as an array in an .npz",
        ) from None


def _deep_pixels(image: Image.Image) -> Array:
    """The values of an image with more than 8 bits a pixel."""
    pixels = np.asarray(image)
    if image.mode == "I" and getattr(image, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1:
        pixels = pixels.view(np.uint32)  # Pillow reads unsigned values as signed.
    if not np.isfinite(pixels).all() or pixels.min() < -0.05 * pixels.max():
        raise ValueError("it has negative values, NaN or an infinity")
    return pixels.astype(np.float64)
