"""Turn a photo into the input of a bundle's graph."""

from __future__ import annotations

import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import FrameFormat
from inlay.load.media.frames import to_frame, to_rgb
from inlay.load.media.images import open_photo, upright_rgb
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.tasklib.modalities.encoder import EncodesInGraph, InputsByGraph, Item, ItemEncoder, ItemInGraph
from inlay.tasklib.modalities.photos.in_graph import PHOTO, photo_in_graph

if TYPE_CHECKING:
    from inlay.graph.expressions import HostGraph


class PhotoEncoder(ItemEncoder, EncodesInGraph):
    def __init__(self, graphs: InputsByGraph, preprocessing: Preprocessing, *, refuses_photos: bool = False) -> None:
        (self.graph,) = graphs
        (self._input,) = graphs[self.graph]
        self._preprocessing = preprocessing
        self.takes_only_arrays = refuses_photos

    def encode(self, item: object, graph: str | None = None) -> Item:
        spec = self._input
        if self.takes_only_arrays:
            raise InputError(
                f'nothing says how a photo becomes "{spec.name}", which was calibrated on arrays.',
                "give arrays that are prepared so, or build again with the steps under [images] in a --recipe",
            )
        if spec.frame and isinstance(item, np.ndarray):
            frame = _as_frame(item, spec.frame)
            if frame.shape == (spec.shape or ())[1:]:
                _, _, height, width = image_sizes(spec)
                return Item(
                    self.graph, {spec.name: frame[np.newaxis]}, region=(0, 0, width, height), size=(width, height)
                )
            item = to_rgb(frame, spec.frame)
        photo = as_photo(item, self._preprocessing)
        arrays = {spec.name: self._preprocessing.array(photo, spec)[np.newaxis]}
        return Item(self.graph, arrays, region=self._preprocessing.region(photo, spec), size=photo.size)

    def instructions(self) -> str:
        return self._preprocessing.instructions(self._input)

    @property
    def photo_preprocessing(self) -> Preprocessing:
        return self._preprocessing

    @property
    def graphs_by_capacity(self) -> list[str]:
        return [self.graph]

    def encode_in(self, host: HostGraph, graph: str) -> ItemInGraph:
        return photo_in_graph(host, self._preprocessing, self._input)

    def held_and_encoded(self, item: object, graph: str) -> tuple[dict[str, Array], Item]:
        pixels = np.asarray(as_photo(item, self._preprocessing).convert("RGB"))
        if self._input.frame == "nv12":
            height, width, _ = pixels.shape
            even = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            frame = to_frame(even, "nv12")[..., 0]
        else:
            frame = to_frame(pixels, self._input.frame or "rgb8")
        return {PHOTO: frame}, self.encode(frame)


def _as_frame(array: Array, frame_format: FrameFormat) -> Array:
    """For a bundle that takes frames, an array is a frame in that format, of any size."""
    if frame_format == "nv12" and array.ndim == 2:
        array = array[..., np.newaxis]
    if array.dtype == np.uint8 and array.ndim == 3 and array.size:
        rows, columns, channels = array.shape
        if frame_format != "nv12" and channels == 3:
            return array
        if frame_format == "nv12" and channels == 1 and rows % 3 == 0 and columns % 2 == 0:
            return array
    wanted = "3/2 of the height x width" if frame_format == "nv12" else "height x width x 3"
    raise InputError(
        f"the array is {array.dtype}{list(array.shape)}, and the bundle takes frames of {frame_format}.",
        f"pass uint8 of {wanted}; or a path, a file's bytes or a Pillow image",
    )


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
