"""Turn image files into samples."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.preprocessing import Preprocessing, image_sizes

# PostScript and Windows metafiles are programs, and Pillow knows the others only by their headers.
_NOT_OPENED = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
_NEVER_IMAGES = (".npy", ".npz", ".raw", ".pb", ".txt", ".csv", ".json", ".xml")
_WHITE_LEVELS = (1, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_TIFF_SAMPLE_FORMAT = 339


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
        self.count = -(-len(files) // image_sizes(spec)[0])
        peaks: dict[str, float] = {}
        with_frames = []
        for file in files:
            with _opened(file) as image:
                if image.mode in ("F", "I"):
                    peaks[image.mode] = max(peaks.get(image.mode, 0), _deep_pixels(image, like=image).max())
                if getattr(image, "is_animated", False) and image.format != "MPO":  # which holds a photo's preview
                    with_frames.append(file.name)
        # Such files do not say which value is white, so the brightest of them all decides.
        self._white = {mode: _white_for(peak) for mode, peak in peaks.items()}
        self.notes = [
            f"In the {'float' if mode == 'F' else '32-bit'} images, {white:,} was taken for white."
            for mode, white in self._white.items()
        ]
        if with_frames:
            self.notes.append(f"Only the first frame was read of {with_frames[0]}, and of any other with several.")

    def read(self) -> Iterator[dict[str, Array]]:
        spec = self._spec
        batch = image_sizes(spec)[0]
        for first in range(0, len(self._files), batch):
            chosen = (self._files[index % len(self._files)] for index in range(first, first + batch))
            array = np.stack([self._how.array(open_photo(file, self._white), spec) for file in chosen])
            yield {spec.name: array if len(spec.shape or ()) == 4 else array[0]}


def open_photo(file: Path | BinaryIO, whites: Mapping[str, float] | None = None) -> Image.Image:
    with _opened(file) as image:
        return upright_rgb(image, whites)


def upright_rgb(image: Image.Image, whites: Mapping[str, float] | None = None) -> Image.Image:
    """A copy, turned as its camera says, with 8 bits a channel. `whites` has the white level of deeper modes."""
    upright = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Pillow would clip them to 8 bits, not scale them.
        pixels = _deep_pixels(upright, like=image)
        own = _white_for(pixels.max()) if image.mode in ("I", "F") else 2**16 - 1
        levels = pixels * (255 / (whites or {}).get(image.mode, own))
        upright = Image.fromarray(np.rint(levels).clip(0, 255).astype(np.uint8))
    return upright.convert("RGB")


def _white_for(peak: float) -> float:
    return next((each for each in _WHITE_LEVELS if peak <= 1.05 * each), peak)


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _NOT_OPENED]


@contextlib.contextmanager
def _opened(file: Path | BinaryIO) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(file, formats=_formats()) as image:
                yield image
    except Exception as error:  # The decoders' errors have no common base.
        raise InputError(
            f"{file if isinstance(file, Path) else 'the data'} cannot be read as an image ({str(error)[:120]}).",
            "leave it out, or save its pixels as an array in an .npz",
        ) from None


def _deep_pixels(image: Image.Image, like: Image.Image) -> Array:
    """The values of an image with more than 8 bits a pixel. It is `like`, or a copy of it that has lost its tags."""
    pixels = np.asarray(image)
    if image.mode == "I" and getattr(like, "tag_v2", {}).get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 1:
        pixels = pixels.view(np.uint32)  # Pillow reads unsigned values as signed.
    if not np.isfinite(pixels).all() or pixels.min() < -0.05 * pixels.max():
        raise ValueError("it has negative values, NaN or an infinity")
    return pixels.astype(np.float64)


def made_up_photo() -> Image.Image:
    """Edges, fine detail and smooth shades, as a photo has them."""
    size = 256  # that of Pillow's gradients
    fractal = Image.effect_mandelbrot((size, size), (-2, -1.5, 1, 1.5), 20)
    return Image.merge("RGB", [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")])
