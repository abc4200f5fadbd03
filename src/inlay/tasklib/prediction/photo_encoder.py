"""Turn a photo into the input of a bundle's graph."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from inlay.errors import InputError
from inlay.load.media.images import open_photo, upright_rgb
from inlay.load.media.preprocessing import Preprocessing
from inlay.tasklib.prediction.head import Graphs, Item

_ROUNDING = 1e-6  # of a pixel


@dataclass(frozen=True, kw_only=True)
class PaddedPhoto(Item):
    """A photo that fills only part of the input, so that its `region` reaches beyond it."""

    size: tuple[int, int]  # width and height


class PhotoEncoder:
    def __init__(self, graphs: Graphs, how: Preprocessing) -> None:
        ((self._graph, (self._input,)),) = graphs.items()
        self._how = how

    def encode(self, item: object, graph: str | None = None) -> Item:
        photo = as_photo(item, self._how)
        arrays = {self._input.name: self._how.array(photo, self._input)[np.newaxis]}
        region = self._how.region(photo, self._input)
        if region[2] - region[0] > photo.width + _ROUNDING or region[3] - region[1] > photo.height + _ROUNDING:
            return PaddedPhoto(self._graph, arrays, region=region, size=photo.size)
        return Item(self._graph, arrays, region=region)

    def instructions(self) -> str:
        return self._how.instructions(self._input)


def as_photo(item: object, how: Preprocessing) -> Image.Image:
    if isinstance(item, str | os.PathLike):
        return open_photo(Path(item).expanduser(), how)
    if isinstance(item, bytes):
        return open_photo(io.BytesIO(item), how)
    if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.shape[2:] in ((), (3,), (4,)) and item.ndim > 1:
        item = Image.fromarray(item)
    if isinstance(item, Image.Image) and min(item.size):
        try:
            return upright_rgb(item, how)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(f"the image cannot be read ({error}).", "open it again, or pass its path") from None
    raise InputError(
        f"the item, of type {type(item).__name__}, is not a photo.",
        "pass a path, a file's bytes, a Pillow image, or a uint8 array of height x width x 3",
    )
