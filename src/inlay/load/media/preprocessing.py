"""How a photo becomes a model's input: its resizing, cropping and normalization."""

import json
import math
from typing import Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.media.library_size import LibrarySize, Pixels

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # in the order of Pillow's numbers
Region = tuple[float, float, float, float]  # left, top, right and bottom, in a photo's pixels
_Box = tuple[int, int, int, int]  # the same, in whole pixels
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Share = Annotated[FiniteFloat, Field(gt=0, le=2)]
_Level = Annotated[int, Field(ge=0, le=255)]
_MOST_RESIZED_PIXELS = 2**24  # A sliver of a photo would otherwise grow without bound.


class Preprocessing(BaseModel):
    """(pixel * scale - mean) / std. The defaults are ImageNet's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # "cover" and "pad" keep the photo's aspect, so that it just covers `resize_to`, or just fits into it.
    resize: Literal["crop", "stretch", "cover", "pad"] = "crop"
    # The shorter side, or the height and width, before the centre is cropped. With none, as little as possible is cut.
    resize_to: Pixels | tuple[Pixels, Pixels] | None = None
    odd_margin: Literal["floor", "round"] = "floor"  # where the crop starts: as in transformers, or in torchvision
    # The height and width of a centre that is cut out before all else, as shares of the photo's shorter side.
    crop_first: tuple[_Share, _Share] | None = None
    fill: tuple[_Level, _Level, _Level] | _Level = 0  # the colour around a photo that leaves part of the input empty
    filter: Filter = "bilinear"
    antialias: bool = True
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: _Positive = 1 / 255
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | FiniteFloat = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] | _Positive = (0.229, 0.224, 0.225)

    transparency: Literal["ignore", "on_white"] = "ignore"
    white: _Positive | None = None  # in photos of more than 8 bits. With none, their type and their values decide.

    # Whether the model or its user stated all this, or the range of the input's values gave their scale, or neither.
    basis: Literal["stated", "range", "guess"] = "stated"
    library_size: LibrarySize | None = None  # where the model's library may give a photo another size than the input's

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        has_size = self.resize != "crop" or self.resize_to is not None
        if not self.antialias and (self.filter != "bilinear" or not has_size):
            raise ValueError('antialias = false needs the bilinear filter, and resize_to if resize is "crop"')
        return self

    def fits(self, spec: TensorSpec) -> bool:
        return spec.dtype in ("float32", "uint8") and _channel_axis(spec) is not None

    def describe(self, spec: TensorSpec) -> str:
        _, colours, height, width = image_sizes(spec)
        if self.resize == "pad":
            fitted = "scaled and padded"
        elif self.resize == "stretch" and not self.crop_first:
            fitted = "stretched"
        else:
            fitted = "scaled and cropped at the centre"
        text = f"{self._colours(colours)}, {fitted} to {width}x{height}"
        if spec.dtype != "uint8":
            mean, std = _listed(colours, self.mean), _listed(colours, self.std)
            text += f", times {self.scale:.4g}, less ({mean}), over ({std})"
        if self.basis == "guess":
            text += ", which is a guess"
        return text

    def instructions(self, spec: TensorSpec) -> str:
        """All that `array` does, for whoever must do the same in another language."""
        colours = image_sizes(spec)[1]
        steps = self._steps_to_size(spec)
        steps.append(f"take its pixels as {self._colours(colours)} from 0 to 255")
        if spec.dtype != "uint8":
            steps.append(f"multiply by {self.scale:.8g}")
            steps.append(f"subtract ({_listed(colours, self.mean)})")
            steps.append(f"divide by ({_listed(colours, self.std)})")
        layout = "first" if _channel_axis(spec) == -3 else "last"
        subject = f"{json.dumps(spec.name)} is a photo, with its channels {layout}"
        if self.basis == "guess":
            return (
                f"{subject}. The model does not say how to prepare it, so check this guess of Inlay's against the "
                f"model's own documentation: {'; '.join(steps)}."
            )
        text = f"{subject}: {'; '.join(steps)}."
        if self.basis == "range":
            text += (
                " The scale of the values follows from the input's range. The model does not state the order of the "
                "colours or how a photo is resized, so those are the usual ones."
            )
        return text

    def per_channel(self, spec: TensorSpec) -> tuple[Array, Array]:
        """The gain and the offset that turn a pixel's value, from 0 to 255, into the input's."""
        colours = image_sizes(spec)[1]
        if spec.dtype == "uint8":
            return np.ones(colours), np.zeros(colours)
        mean = np.broadcast_to(_for(colours, self.mean), colours)
        std = np.broadcast_to(_for(colours, self.std), colours)
        return self.scale / std, -mean / std

    def region(self, photo: Image.Image, spec: TensorSpec) -> Region:
        """Where the model's input lies on the photo. Any padding lies beyond the photo's edges."""
        first_left, first_top, first_right, first_bottom = self._first_crop(photo)
        source = first_right - first_left, first_bottom - first_top
        (width, height), (left, top, right, bottom) = self._geometry(source, spec)
        across = source[0] / width
        down = source[1] / height
        return (
            first_left + left * across,
            first_top + top * down,
            first_left + right * across,
            first_top + bottom * down,
        )

    def array(self, photo: Image.Image, spec: TensorSpec) -> Array:
        """One photo of 8 bits a channel, in the input's layout and with no axis for the batch."""
        colours = image_sizes(spec)[1]
        mode = "RGB" if colours == 3 else "L"
        if photo.mode != mode:
            photo = photo.convert(mode)
        array = self._at_input_size(photo, spec)
        if self.channels == "bgr":
            array = array[..., ::-1]
        if spec.dtype == "uint8":
            array = np.rint(array)
        else:
            array = (array * np.float32(self.scale) - _for(colours, self.mean)) / _for(colours, self.std)
        if _channel_axis(spec) == -3:
            array = array.transpose(2, 0, 1)
        return np.ascontiguousarray(array, spec.dtype)

    def _at_input_size(self, photo: Image.Image, spec: TensorSpec) -> Array:
        """Levels from 0 to 255, by row, column and colour."""
        _, colours, height, width = image_sizes(spec)
        cropped = photo
        if self.crop_first:  # `Image.crop` would take the centre of a very large photo for an attack.
            box = self._first_crop(photo)
            cropped = photo.transform((box[2] - box[0], box[3] - box[1]), Image.Transform.EXTENT, box)
        size, window = self._geometry(cropped.size, spec)
        if self.resize == "crop" and self.resize_to is None:
            return self._part(cropped, size, window, (width, height))

        left, top, right, bottom = map(int, window)
        seen = max(left, 0), max(top, 0), min(right, int(size[0])), min(bottom, int(size[1]))
        if math.prod(size) <= max(_MOST_RESIZED_PIXELS, width * height):
            # The libraries resize the whole photo and then crop it, and only the same two steps round as they do.
            pixels = self._resized(cropped, (int(size[0]), int(size[1])))[seen[1] : seen[3], seen[0] : seen[2]]
        else:
            pixels = self._part(cropped, size, seen, (seen[2] - seen[0], seen[3] - seen[1]))
        canvas = np.full((height, width, colours), _for(colours, self.fill), np.float32)
        canvas[seen[1] - top : seen[3] - top, seen[0] - left : seen[2] - left] = pixels
        return canvas

    def _resized(self, photo: Image.Image, size: tuple[int, int]) -> Array:
        if self.antialias:
            return _levels(photo.resize(size, Image.Resampling[self.filter.upper()]))
        rows = _interpolated(_levels(photo), size[1])
        return _interpolated(rows.swapaxes(0, 1), size[0]).swapaxes(0, 1)

    def _part(self, photo: Image.Image, whole: tuple[float, float], part: Region, size: tuple[int, int]) -> Array:
        """One part of the photo as it would be at the size `whole`, without resizing the rest."""
        across = photo.width / whole[0]
        down = photo.height / whole[1]
        left, top = max(part[0] * across, 0), max(part[1] * down, 0)
        right, bottom = min(part[2] * across, photo.width), min(part[3] * down, photo.height)
        return _levels(photo.resize(size, Image.Resampling[self.filter.upper()], (left, top, right, bottom)))

    def _first_crop(self, photo: Image.Image) -> _Box:
        if self.crop_first is None:
            return 0, 0, photo.width, photo.height
        height, width = (max(int(share * min(photo.size)), 1) for share in self.crop_first)
        left = (photo.width - width) // 2
        top = (photo.height - height) // 2
        return left, top, left + width, top + height

    def _geometry(self, photo: tuple[int, int], spec: TensorSpec) -> tuple[tuple[float, float], Region]:
        """The width and height to which a photo of this width and height is resized, and the input's place on that."""
        *_, height, width = image_sizes(spec)
        if self.resize == "crop" and self.resize_to is None:
            zoom = max(width / photo[0], height / photo[1])
            left = (zoom * photo[0] - width) / 2
            top = (zoom * photo[1] - height) / 2
            return (zoom * photo[0], zoom * photo[1]), (left, top, left + width, top + height)
        size = self._resized_size(photo, spec)
        left = self._margin(size[0] - width)
        top = self._margin(size[1] - height)
        return size, (left, top, left + width, top + height)

    def _resized_size(self, photo: tuple[int, int], spec: TensorSpec) -> tuple[int, int]:
        if self.resize == "crop" and isinstance(self.resize_to, int):
            return self.resize_to * photo[0] // min(photo), self.resize_to * photo[1] // min(photo)
        width, height = self._target(spec)
        if self.resize in ("crop", "stretch"):
            return width, height
        if self.library_size and self.library_size.of((photo[1], photo[0])) == (height, width):
            return width, height  # The library rounds the photo's aspect to this very size, so there is no border.
        ratios = photo[0] / width, photo[1] / height
        ratio = min(ratios) if self.resize == "cover" else max(ratios)
        return max(round(photo[0] / ratio), 1), max(round(photo[1] / ratio), 1)

    def _target(self, spec: TensorSpec) -> tuple[int, int]:
        """The width and height that the resizing aims at."""
        if self.resize == "stretch" or self.resize_to is None:
            *_, height, width = image_sizes(spec)
            return width, height
        if isinstance(self.resize_to, int):
            return self.resize_to, self.resize_to
        return self.resize_to[1], self.resize_to[0]

    def _margin(self, excess: int) -> int:
        """Where the crop starts along a side that is longer than the input's by `excess`, or shorter."""
        if self.odd_margin == "floor":
            return excess // 2
        if excess < 0:
            return math.ceil(excess / 2)
        return round(excess / 2)

    def _steps_to_size(self, spec: TensorSpec) -> list[str]:
        _, colours, height, width = image_sizes(spec)
        steps = []
        if self.crop_first:
            steps.append(
                f"crop the centre, {self.crop_first[1]:.6g} times as wide and {self.crop_first[0]:.6g} times as high "
                "as its shorter side"
            )
        target = "{}x{}".format(*self._target(spec))
        if self.resize == "pad":
            size = f"to just fit into {target}"
        elif self.resize == "cover" or (self.resize == "crop" and self.resize_to is None):
            size = f"to just cover {target}"
        elif self.resize == "crop" and isinstance(self.resize_to, int):
            size = f"to a shorter side of {self.resize_to}"
        else:
            size = f"to {target}"
        antialiasing = "" if self.antialias else " and no antialiasing"
        steps.append(f"resize it {size} with a {self.filter} filter{antialiasing}")
        if self.resize == "pad":
            steps.append(f"centre it on {width}x{height} pixels of the colour ({_listed(colours, self.fill)})")
        elif self.resize != "stretch":
            steps.append(f"crop the centre to {width}x{height}")
        return steps

    def _colours(self, colours: int) -> str:
        return self.channels.upper() if colours == 3 else "grey"


def image_sizes(spec: TensorSpec) -> tuple[int, int, int, int]:
    """Batch, colours, height and width."""
    batch, a, b, c = [1, *(size or 1 for size in spec.shape or ())][-4:]
    return (batch, a, b, c) if _channel_axis(spec) == -3 else (batch, c, a, b)


def _channel_axis(spec: TensorSpec) -> int | None:
    shape = spec.shape or ()
    fitting = (axis for count in (3, 1) for axis in (-3, -1) if len(shape) in (3, 4) and shape[axis] == count)
    return next(fitting, None)


def _levels(photo: Image.Image) -> Array:
    """By row, column and colour, also for a grey photo."""
    return np.asarray(photo).reshape(photo.height, photo.width, -1)


def _interpolated(pixels: Array, count: int) -> Array:
    """So many rows, each from the two nearest. Pillow's filters all widen as they shrink a photo, and this does not."""
    last = len(pixels) - 1
    centres = ((np.arange(count) + 0.5) * len(pixels) / count - 0.5).clip(0, last)
    above = centres.astype(np.int64)
    below = np.minimum(above + 1, last)
    weights = (centres - above).astype(np.float32)[:, np.newaxis, np.newaxis]
    rows: Array = pixels[above] * (1 - weights) + pixels[below] * weights
    return rows


def _for(colours: int, numbers: tuple[float, ...] | float) -> Array:
    array = np.atleast_1d(np.asarray(numbers, np.float32))
    return array if colours == 3 else array.mean(keepdims=True)


def _listed(colours: int, numbers: tuple[float, ...] | float) -> str:
    return ", ".join(f"{number:g}" for number in _for(colours, numbers))
