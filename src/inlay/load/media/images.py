"""Turn image files into photos of 8 bits a channel, and those into samples."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.media.library_size import Size
from inlay.load.media.photo_files import opened_photo
from inlay.load.media.preprocessing import Preprocessing, image_sizes

_WHITE_LEVELS = (1, 255, 2**16 - 1, 2**31 - 1, 2**32 - 1)
_WHITE_OF_12_BITS = 2**12 - 1
_TIFF_SAMPLE_FORMAT = 339
_UNSIGNED_INTEGERS = 1
# With these of EXIF's orientations, a photo's width and height change places.
_ON_ITS_SIDE = (5, 6, 7, 8)
# In these formats, any further frames only go with the one photo.
_WITH_PREVIEWS = ("MPO", "HEIF")
_DEPTHS = {"F": "float", "I": "32-bit", "I;16": "16-bit"}


class Images:
    """Image files as the samples of one input. A last batch is filled up from the first images."""

    def __init__(self, files: Sequence[Path], spec: TensorSpec, preprocessing: Preprocessing) -> None:
        self._files = files
        self._spec = spec
        self._preprocessing = preprocessing
        self._batch = image_sizes(spec).batch
        self.count = math.ceil(len(files) / self._batch)
        self.notes: list[str] = []
        brightest: dict[str, tuple[float, Path]] = {}
        with_frames = []
        for file in files:
            with opened_photo(file) as image:
                if depth := _depth(image):
                    if preprocessing.white:
                        peak = np.asarray(image).max()
                    else:
                        peak = _deep_pixels(image, like=image).max()
                    so_far = brightest.get(depth, (0, file))
                    brightest[depth] = max(so_far, (peak, file))
                if getattr(image, "is_animated", False) and image.format not in _WITH_PREVIEWS:
                    with_frames.append(file.name)

        # Such files do not say which value is white, so the brightest of them all decides.
        self._whites: dict[str, float] = {}
        for depth, (peak, file) in brightest.items():
            if preprocessing.white is None:
                _refuse_unused_bits(depth, peak, str(file))
                white = _white_for(depth, peak)
                self._whites[depth] = white
                if depth != "16-bit":
                    self.notes.append(f"In the {depth} images, {white:,} was taken for white.")
            elif peak > preprocessing.white:
                self.notes.append(
                    f"The model takes {preprocessing.white:g} for white, and {file.name} reaches {peak:g}."
                )
        if with_frames:
            self.notes.append(f"Only the first frame was read of {with_frames[0]}, and of any other with several.")

    def read(self) -> Iterator[dict[str, Array]]:
        has_batch_axis = len(self._spec.shape or ()) == 4
        for first in range(0, len(self._files), self._batch):
            arrays = []
            for index in range(first, first + self._batch):
                arrays.append(self._array(self._files[index % len(self._files)]))
            if has_batch_axis:
                yield {self._spec.name: np.stack(arrays)}
            else:
                yield {self._spec.name: arrays[0]}

    def _array(self, file: Path) -> Array:
        with opened_photo(file) as image:
            depth = _depth(image)
            if depth in self._whites:
                pixels = _deep_pixels(ImageOps.exif_transpose(image), like=image)
                photo = _in_8_bits(pixels, self._whites[depth])
            else:
                photo = upright_rgb(image, self._preprocessing, str(file))
        return self._preprocessing.array(photo, self._spec)


def open_photo(file: Path | BinaryIO, preprocessing: Preprocessing | None = None) -> Image.Image:
    """The photo as the model takes it, or with no `preprocessing`, as a viewer shows it."""
    name = str(file) if isinstance(file, Path) else "the image"
    with opened_photo(file) as image:
        return upright_rgb(image, preprocessing, name)


def upright_rgb(image: Image.Image, preprocessing: Preprocessing | None = None, name: str = "the image") -> Image.Image:
    """A copy, turned as its camera says, with 8 bits a channel."""
    photo = ImageOps.exif_transpose(image)
    if depth := _depth(image):
        white = preprocessing.white if preprocessing else None
        if white == 255:  # Pillow clips the values, and the models' libraries leave it at that.
            return photo.convert("RGB")
        pixels = _deep_pixels(photo, like=image)
        if white is None:
            if preprocessing:
                _refuse_unused_bits(depth, pixels.max(), name)
            white = _white_for(depth, pixels.max())
        photo = _in_8_bits(pixels, white)
    elif photo.has_transparency_data:
        photo = photo.convert("RGBA")
        if preprocessing is None or preprocessing.transparency == "on_white":
            photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo)
    if photo.mode != "RGB":
        photo = photo.convert("RGB")
    return photo


def upright_size(file: Path) -> Size:
    """The height and width of the photo once it is turned as its camera says."""
    with opened_photo(file) as image:
        if image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE:
            return image.width, image.height
        return image.height, image.width  # Pillow turns a TIFF by itself.


def _depth(image: Image.Image) -> str | None:
    """None for 8 bits a channel. The forms of 16 bits differ only in the order of their bytes."""
    return _DEPTHS.get(image.mode[:4])


def _in_8_bits(pixels: Array, white: float) -> Image.Image:
    levels = np.rint(pixels * (255 / white)).clip(0, 255)
    return Image.fromarray(levels.astype(np.uint8))


def _white_for(depth: str, peak: float) -> float:
    if depth == "16-bit":
        return 2**16 - 1
    for level in _WHITE_LEVELS:
        if peak <= 1.05 * level:
            return level
    return peak


def _refuse_unused_bits(depth: str, peak: float, name: str) -> None:
    """Sensors of 10 or 12 bits are often saved in 16 with no scaling, and nothing tells that from a dark photo."""
    if depth == "16-bit" and 0 < peak <= _WHITE_OF_12_BITS:
        raise InputError(
            f"{name} has 16 bits a pixel and no value above {peak:,.0f}, so it would be read as nearly black.",
            f"scale it to 8 or 16 bits, or build with its white level under [images] in a --recipe: "
            f"white = {_WHITE_OF_12_BITS} for 12 bits",
        )


def _deep_pixels(image: Image.Image, like: Image.Image) -> Array:
    """The values of an image with more than 8 bits a pixel. It is `like`, or a copy of it that has lost its tags."""
    pixels = np.asarray(image)
    if image.mode == "I":
        tiff_tags = getattr(like, "tag_v2", {})
        sample_formats = tiff_tags.get(_TIFF_SAMPLE_FORMAT, (_UNSIGNED_INTEGERS,))
        if sample_formats[0] == _UNSIGNED_INTEGERS:
            pixels = pixels.view(np.uint32)  # Pillow reads unsigned values as signed.
    if not np.isfinite(pixels).all() or pixels.min() < -0.05 * pixels.max():
        raise ValueError("it has negative values, NaN or an infinity")
    return pixels.astype(np.float64)


def made_up_photo() -> Image.Image:
    """Edges, fine detail and smooth shades, as a photo has them."""
    size = 256  # Pillow's gradients have this size.
    fractal = Image.effect_mandelbrot((size, size), (-2, -1.5, 1, 1.5), 20)
    return Image.merge("RGB", [fractal, Image.linear_gradient("L"), Image.radial_gradient("L")])
