"""How a photo becomes a model's input: its resizing, cropping and normalization."""

import json
import math
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, model_validator

from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.media.frames import to_frame
from inlay.load.media.library_size import LibrarySize, Pixels

# The filters are in the order of Pillow's numbers for them.
Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
# A region is a left, a top, a right and a bottom edge, in a photo's pixels. A box has them in whole pixels.
Region = tuple[float, float, float, float]
_Box = tuple[int, int, int, int]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Fraction = Annotated[FiniteFloat, Field(gt=0, le=2)]
_Level = Annotated[int, Field(ge=0, le=255)]
_MOST_RESIZED_PIXELS = 2**24  # A sliver of a photo would otherwise grow without bound.


class ImageSizes(NamedTuple):
    batch: int
    colours: int
    height: int
    width: int


class Preprocessing(BaseModel):
    """A photo is resized and cropped, and each value becomes (pixel * scale - mean) / std.

    The defaults are ImageNet's.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    # "cover" and "pad" keep the photo's aspect, so that it just covers `resize_to`, or just fits into it.
    resize: Literal["crop", "stretch", "cover", "pad"] = "crop"
    # This is the shorter side, or the height and width, before the centre is cropped. With none, as little as possible
    # is cut.
    resize_to: Pixels | tuple[Pixels, Pixels] | None = None
    # Where a margin is odd, transformers starts the crop at "floor", and torchvision at "round".
    odd_margin: Literal["floor", "round"] = "floor"
    # A centre of this height and width, as fractions of the photo's shorter side, is cut out before all else.
    crop_first: tuple[_Fraction, _Fraction] | None = None
    # This colour lies around a photo that leaves part of the input empty.
    fill: tuple[_Level, _Level, _Level] | _Level = 0
    filter: Filter = "bilinear"
    antialias: bool = True
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: _Positive = 1 / 255
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | FiniteFloat = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] | _Positive = (0.229, 0.224, 0.225)

    transparency: Literal["ignore", "on_white"] = "ignore"
    # This value is white in photos of more than 8 bits. With none, their type and their values decide.
    white: _Positive | None = None

    # The model or its user may have stated all this, or the range of the input's values may have given their scale.
    basis: Literal["stated", "range", "guess"] = "stated"
    # This is set where the model's library may give a photo another size than the input's.
    library_size: LibrarySize | None = None

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        has_size = self.resize != "crop" or self.resize_to is not None
        if not self.antialias and (self.filter != "bilinear" or not has_size):
            raise ValueError('antialias = false needs the bilinear filter, and resize_to if resize is "crop"')
        return self

    def fits(self, spec: TensorSpec) -> bool:
        return spec.dtype in ("float32", "uint8") and _channel_axis(spec) is not None

    def takes_one_photo(self, spec: TensorSpec) -> bool:
        return self.fits(spec) and len(spec.shape or ()) == 4 and image_sizes(spec).batch == 1

    def describe(self, spec: TensorSpec) -> str:
        _, colours, height, width = image_sizes(spec)
        if self.resize == "pad":
            fitted = "scaled and padded"
        elif self.resize == "stretch" and not self.crop_first:
            fitted = "stretched"
        else:
            fitted = "scaled and cropped at the centre"
        text = f"{self._colours(spec)}, {fitted} to {width}x{height}"
        if spec.dtype != "uint8":
            mean = _listed(colours, self.mean)
            std = _listed(colours, self.std)
            text += f", times {self.scale:.4g}, less ({mean}), over ({std})"
        if self.basis == "guess":
            text += ", which is a guess"
        return text

    def instructions(self, spec: TensorSpec) -> str:
        """All that `array` does, for whoever must do the same in another language."""
        colours = image_sizes(spec).colours
        steps = self._steps_to_size(spec)
        if spec.frame == "nv12":
            steps.append("take it as NV12, with BT.601's colours in the limited range")
        else:
            steps.append(f"take its pixels as {self._colours(spec)} from 0 to 255")
        if spec.dtype != "uint8":
            steps.append(f"multiply by {self.scale:.8g}")
            steps.append(f"subtract ({_listed(colours, self.mean)})")
            steps.append(f"divide by ({_listed(colours, self.std)})")
        layout = "last" if has_channels_last(spec) else "first"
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
        colours = image_sizes(spec).colours
        if spec.dtype == "uint8":
            return np.ones(colours), np.zeros(colours)
        mean = np.broadcast_to(per_colour(colours, self.mean), colours)
        std = np.broadcast_to(per_colour(colours, self.std), colours)
        return self.scale / std, -mean / std

    def region(self, photo: Image.Image, spec: TensorSpec) -> Region:
        """Where the model's input lies on the photo. Any padding lies beyond the photo's edges."""
        first_left, first_top, first_right, first_bottom = self._first_crop(photo)
        cropped_width = first_right - first_left
        cropped_height = first_bottom - first_top
        (width, height), (left, top, right, bottom) = self._geometry((cropped_width, cropped_height), spec)
        across = cropped_width / width
        down = cropped_height / height
        return (
            first_left + left * across,
            first_top + top * down,
            first_left + right * across,
            first_top + bottom * down,
        )

    def array(self, photo: Image.Image, spec: TensorSpec) -> Array:
        """One photo of 8 bits a channel, in the input's layout and with no axis for the batch."""
        mode = "RGB" if image_sizes(spec).colours == 3 else "L"
        if photo.mode != mode:
            photo = photo.convert(mode)
        return self.of_levels(self._at_input_size(photo, spec), spec)

    def of_levels(self, array: Array, spec: TensorSpec) -> Array:
        """The same for levels from 0 to 255, by row, column and colour, that have the input's size already."""
        if spec.frame:
            return to_frame(array, spec.frame)
        colours = image_sizes(spec).colours
        if self.channels == "bgr":
            array = array[..., ::-1]
        if spec.dtype == "uint8":
            array = np.rint(array)
        else:
            array = (array * np.float32(self.scale) - per_colour(colours, self.mean)) / per_colour(colours, self.std)
        if _channel_axis(spec) == -3:
            array = array.transpose(2, 0, 1)
        return np.ascontiguousarray(array, spec.dtype)

    def _at_input_size(self, photo: Image.Image, spec: TensorSpec) -> Array:
        """Levels from 0 to 255, by row, column and colour."""
        _, colours, height, width = image_sizes(spec)
        cropped = photo
        if self.crop_first:  # `Image.crop` would take the centre of a very large photo for an attack.
            box = self._first_crop(photo)
            cropped = photo.transform(_size_of(box), Image.Transform.EXTENT, box)
        size, window = self._geometry(cropped.size, spec)
        if self.resize == "crop" and self.resize_to is None:
            return self._part(cropped, size, window, (width, height))

        resized_width = int(size[0])
        resized_height = int(size[1])
        # The input's window may reach beyond the photo, and these are the edges of what it sees of it.
        window_left, window_top, window_right, window_bottom = window
        left = max(int(window_left), 0)
        top = max(int(window_top), 0)
        right = min(int(window_right), resized_width)
        bottom = min(int(window_bottom), resized_height)
        if resized_width * resized_height <= max(_MOST_RESIZED_PIXELS, width * height):
            # The libraries resize the whole photo and then crop it, and only the same two steps round as they do.
            resized = self._resized(cropped, resized_width, resized_height)
            pixels = resized[top:bottom, left:right]
        else:
            seen = left, top, right, bottom
            pixels = self._part(cropped, size, seen, _size_of(seen))

        canvas = np.full((height, width, colours), per_colour(colours, self.fill), np.float32)
        rows = slice(top - int(window_top), bottom - int(window_top))
        columns = slice(left - int(window_left), right - int(window_left))
        canvas[rows, columns] = pixels
        return canvas

    def _resized(self, photo: Image.Image, width: int, height: int) -> Array:
        if self.antialias:
            return _levels(photo.resize((width, height), Image.Resampling[self.filter.upper()]))
        rows = _interpolated(_levels(photo), height)
        columns = _interpolated(rows.swapaxes(0, 1), width)
        return columns.swapaxes(0, 1)

    def _part(self, photo: Image.Image, whole: tuple[float, float], part: Region, size: tuple[int, int]) -> Array:
        """One part of the photo as it would be at the size `whole`, without resizing the rest."""
        across = photo.width / whole[0]
        down = photo.height / whole[1]
        left, top, right, bottom = part
        on_photo = (
            max(left * across, 0),
            max(top * down, 0),
            min(right * across, photo.width),
            min(bottom * down, photo.height),
        )
        return _levels(photo.resize(size, Image.Resampling[self.filter.upper()], on_photo))

    def _first_crop(self, photo: Image.Image) -> _Box:
        if self.crop_first is None:
            return 0, 0, photo.width, photo.height
        height_fraction, width_fraction = self.crop_first
        shorter_side = min(photo.size)
        height = max(int(height_fraction * shorter_side), 1)
        width = max(int(width_fraction * shorter_side), 1)
        left = (photo.width - width) // 2
        top = (photo.height - height) // 2
        return left, top, left + width, top + height

    def _geometry(self, photo: tuple[int, int], spec: TensorSpec) -> tuple[tuple[float, float], Region]:
        """The width and height to which a photo of this width and height is resized, and the input's place on that."""
        _, _, height, width = image_sizes(spec)
        if self.resize == "crop" and self.resize_to is None:
            photo_width, photo_height = photo
            zoom = max(width / photo_width, height / photo_height)
            left = (zoom * photo_width - width) / 2
            top = (zoom * photo_height - height) / 2
            return (zoom * photo_width, zoom * photo_height), (left, top, left + width, top + height)
        resized_width, resized_height = self._resized_size(photo, spec)
        left = self._margin(resized_width - width)
        top = self._margin(resized_height - height)
        return (resized_width, resized_height), (left, top, left + width, top + height)

    def _resized_size(self, photo: tuple[int, int], spec: TensorSpec) -> tuple[int, int]:
        photo_width, photo_height = photo
        if self.resize == "crop" and isinstance(self.resize_to, int):
            shorter_side = min(photo)
            return self.resize_to * photo_width // shorter_side, self.resize_to * photo_height // shorter_side
        width, height = self.target(spec)
        if self.resize in ("crop", "stretch"):
            return width, height
        if self.library_size and self.library_size.of((photo_height, photo_width)) == (height, width):
            return width, height  # The library rounds the photo's aspect to this very size, so there is no border.
        if self.resize == "cover":
            ratio = min(photo_width / width, photo_height / height)
        else:
            ratio = max(photo_width / width, photo_height / height)
        return max(round(photo_width / ratio), 1), max(round(photo_height / ratio), 1)

    def target(self, spec: TensorSpec) -> tuple[int, int]:
        """The width and height that the resizing aims at."""
        if self.resize == "stretch" or self.resize_to is None:
            _, _, height, width = image_sizes(spec)
            return width, height
        if isinstance(self.resize_to, int):
            return self.resize_to, self.resize_to
        height, width = self.resize_to
        return width, height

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
        target_width, target_height = self.target(spec)
        target = f"{target_width}x{target_height}"
        if self.resize == "pad":
            size = f"to just fit into {target}"
        elif self.resize == "cover" or (self.resize == "crop" and self.resize_to is None):
            size = f"to just cover {target}"
        elif self.resize == "crop" and isinstance(self.resize_to, int):
            size = f"to a shorter side of {self.resize_to}"
        else:
            size = f"to {target}"
        resizing = f"resize it {size} with a {self.filter} filter"
        if not self.antialias:
            resizing += " and no antialiasing"
        steps.append(resizing)
        if self.resize == "pad":
            steps.append(f"centre it on {width}x{height} pixels of the colour ({_listed(colours, self.fill)})")
        elif self.resize != "stretch":
            steps.append(f"crop the centre to {width}x{height}")
        return steps

    def _colours(self, spec: TensorSpec) -> str:
        if spec.frame:
            return spec.frame.removesuffix("8").upper()
        if image_sizes(spec).colours == 3:
            return self.channels.upper()
        return "grey"


def has_channels_last(spec: TensorSpec) -> bool:
    return _channel_axis(spec) == -1


def image_sizes(spec: TensorSpec) -> ImageSizes:
    sizes = [size or 1 for size in spec.shape or ()]
    batch = sizes[-4] if len(sizes) > 3 else 1
    if spec.frame == "nv12":
        return ImageSizes(batch, 3, sizes[1] * 2 // 3, sizes[2])
    if _channel_axis(spec) == -3:
        colours, height, width = sizes[-3:]
    else:
        height, width, colours = sizes[-3:]
    return ImageSizes(batch, colours, height, width)


def _channel_axis(spec: TensorSpec) -> int | None:
    shape = spec.shape or ()
    if spec.frame:
        return -1
    if len(shape) not in (3, 4):
        return None
    for colours in (3, 1):
        for axis in (-3, -1):
            if shape[axis] == colours:
                return axis
    return None


def _size_of(box: _Box) -> tuple[int, int]:
    left, top, right, bottom = box
    return right - left, bottom - top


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


def per_colour(colours: int, numbers: tuple[float, ...] | float) -> Array:
    array: Array = np.atleast_1d(np.asarray(numbers, np.float32))
    if colours != 3:
        array = array.mean(keepdims=True)
    return array


def _listed(colours: int, numbers: tuple[float, ...] | float) -> str:
    return ", ".join(f"{number:g}" for number in per_colour(colours, numbers))
