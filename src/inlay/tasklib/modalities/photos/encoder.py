"""Turn a photo into the input of a bundle's graph."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.media.images import open_photo, upright_rgb
from inlay.load.media.preprocessing import Preprocessing
from inlay.tasklib.modalities.encoder import InputsByGraph, Item, ItemEncoder

# A region that passes the photo's edge by less than this part of a pixel does so only by rounding.
_ROUNDING = 1e-6


@dataclass(frozen=True, kw_only=True)
class PaddedPhoto(Item):
    """A photo that fills only part of the input, so that its `region` reaches beyond its `size`, which is its width
    and height."""

    size: tuple[int, int]


class PhotoEncoder(ItemEncoder):
    def __init__(self, graphs: InputsByGraph, preprocessing: Preprocessing) -> None:
        (self.graph,) = graphs
        (self._input,) = graphs[self.graph]
        self._preprocessing = preprocessing

    def encode(self, item: object, graph: str | None = None) -> Item:
        photo = as_photo(item, self._preprocessing)
        pixels = self._preprocessing.array(photo, self._input)
        arrays = {self._input.name: pixels[np.newaxis]}
        region = self._preprocessing.region(photo, self._input)
        left, top, right, bottom = region
        if right - left > photo.width + _ROUNDING or bottom - top > photo.height + _ROUNDING:
            return PaddedPhoto(self.graph, arrays, region=region, size=photo.size)
        return Item(self.graph, arrays, region=region)

    def instructions(self) -> str:
        return self._preprocessing.instructions(self._input)

    @property
    def photo_preprocessing(self) -> Preprocessing:
        return self._preprocessing


def as_photo(item: object, preprocessing: Preprocessing) -> Image.Image:
    if isinstance(item, str | os.PathLike):
        return open_photo(Path(item).expanduser(), preprocessing)
    if isinstance(item, bytes):
        return open_photo(io.BytesIO(item), preprocessing)
    if isinstance(item, np.ndarray) and _holds_pixels(item):
        item = Image.fromarray(item)
    if isinstance(item, Image.Image) and item.width > 0 and item.height > 0:
        try:
            return upright_rgb(item, preprocessing)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"the image cannot be read ({error}).", "open it again, or pass its path") from None
    raise InputError(
        f"the item, of type {type(item).__name__}, is not a photo.",
        "pass a path, a file's bytes, a Pillow image, or a uint8 array of height x width x 3",
    )


def _holds_pixels(array: Array) -> bool:
    is_grey = array.ndim == 2
    is_rgb_or_rgba = array.ndim == 3 and array.shape[2] in (3, 4)
    return array.dtype == np.uint8 and (is_grey or is_rgb_or_rgba)
