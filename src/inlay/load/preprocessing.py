"""How a photo becomes a model's input: its resizing, cropping and normalization."""

import json
import math
from typing import Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec

Filter = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]  # in the order of Pillow's numbers
Region = tuple[float, float, float, float]  # left, top, right and bottom, in a photo's pixels
_Positive = Annotated[FiniteFloat, Field(gt=0)]
Pixels = Annotated[int, Field(ge=1, le=2**14)]
_MOST_RESIZED_PIXELS = 2**24  # A sliver of a photo would otherwise grow without bound.


class Preprocessing(BaseModel):
    """(pixel * scale - mean) / std. The defaults are ImageNet's."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    resize: Literal["crop", "stretch"] = "crop"
    # The shorter side, or the height and width, before the centre is cropped. With none, as little as possible is cut.
    resize_to: Pixels | tuple[Pixels, Pixels] | None = None
    odd_margin: Literal["floor", "round"] = "floor"  # where the crop starts: as in transformers, or in torchvision
    filter: Filter = "bilinear"
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: _Positive = 1 / 255
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat] | FiniteFloat = (0.485, 0.456, 0.406)
    std: tuple[_Positive, _Positive, _Positive] | _Positive = (0.229, 0.224, 0.225)

    def fits(self, spec: TensorSpec) -> bool:
        return spec.dtype in ("float32", "uint8") and _channel_axis(spec) is not None

    def describe(self, spec: TensorSpec) -> str:
        _, colours, height, width = image_sizes(spec)
        how = "scaled and cropped at the centre" if self.resize == "crop" else "stretched"
        pixels = f"{self.channels.upper() if colours == 3 else 'grey'}, {how} to {width}x{height}"
        mean, std = (", ".join(f"{number:g}" for number in _for(colours, each)) for each in (self.mean, self.std))
        return pixels + ("" if spec.dtype == "uint8" else f", times {self.scale:.4g}, less ({mean}), over ({std})")

    def instructions(self, spec: TensorSpec) -> str:
        """All that `array` does, for whoever must do the same in another language."""
        _, colours, height, width = image_sizes(spec)
        if self.resize == "stretch":
            steps = [f"resize it to {width}x{height}"]
        else:
            if isinstance(self.resize_to, tuple):
                size = f"to {self.resize_to[1]}x{self.resize_to[0]}"
            else:
                size = f"to a shorter side of {self.resize_to}" if self.resize_to else f"to just cover {width}x{height}"
            steps = [f"resize it {size}", f"crop the centre to {width}x{height}"]
        steps[0] += f" with a {self.filter} filter"
        steps.append(f"take its pixels as {self.channels.upper() if colours == 3 else 'grey'} from 0 to 255")
        if spec.dtype != "uint8":
            mean, std = (", ".join(f"{number:g}" for number in _for(colours, each)) for each in (self.mean, self.std))
            steps += [f"multiply by {self.scale:.8g}", f"subtract ({mean})", f"divide by ({std})"]
        layout = "first" if _channel_axis(spec) == -3 else "last"
        return f"{json.dumps(spec.name)} is a photo, with its channels {layout}: {'; '.join(steps)}."

    def per_channel(self, spec: TensorSpec) -> tuple[Array, Array]:
        """The gain and the offset that turn a pixel's value, from 0 to 255, into the input's."""
        colours = image_sizes(spec)[1]
        if spec.dtype == "uint8":
            return np.ones(colours), np.zeros(colours)
        mean, std = (np.broadcast_to(_for(colours, each), colours) for each in (self.mean, self.std))
        return self.scale / std, -mean / std

    def region(self, photo: Image.Image, spec: TensorSpec) -> Region:
        """The part of the photo that the model sees."""
        (width, height), (left, top, right, bottom) = self._geometry(photo, spec)
        across = photo.width / width
        down = photo.height / height
        return (
            max(left * across, 0),
            max(top * down, 0),
            min(right * across, photo.width),
            min(bottom * down, photo.height),
        )

    def array(self, photo: Image.Image, spec: TensorSpec) -> Array:
        """One photo of 8 bits a channel, in the input's layout and with no axis for the batch."""
        _, colours, height, width = image_sizes(spec)
        plain = photo.convert("RGB" if colours == 3 else "L")
        smoothing = Image.Resampling[self.filter.upper()]
        size, kept = self._geometry(photo, spec)
        if (
            self.resize_to and math.prod(size) <= _MOST_RESIZED_PIXELS
        ):  # in the libraries' two steps, to round as they do
            resized = plain.resize((int(size[0]), int(size[1])), smoothing).crop(kept)
        else:
            resized = plain.resize((width, height), smoothing, self.region(photo, spec))
        array = np.asarray(resized).reshape(height, width, colours)
        array = array[..., ::-1] if self.channels == "bgr" else array
        if spec.dtype != "uint8":
            array = (array * np.float32(self.scale) - _for(colours, self.mean)) / _for(colours, self.std)
        return np.ascontiguousarray(array.transpose(2, 0, 1) if _channel_axis(spec) == -3 else array, spec.dtype)

    def _geometry(self, photo: Image.Image, spec: TensorSpec) -> tuple[tuple[float, float], Region]:
        """The width and height to which the whole photo is resized, and the part of that which is kept."""
        *_, height, width = image_sizes(spec)
        size: tuple[float, float]
        if self.resize == "stretch":
            size = width, height
        elif isinstance(self.resize_to, tuple):
            size = self.resize_to[1], self.resize_to[0]
        elif self.resize_to:
            shorter = min(photo.size)
            size = self.resize_to * photo.width // shorter, self.resize_to * photo.height // shorter
        else:
            zoom = max(width / photo.width, height / photo.height)
            size = zoom * photo.width, zoom * photo.height
        left, top = ((whole - kept) / 2 for whole, kept in zip(size, (width, height), strict=True))
        if self.resize_to:  # A photo that is too small for the crop gets a black border.
            left, top = (round(each) if self.odd_margin == "round" else math.floor(each) for each in (left, top))
        return size, (left, top, left + width, top + height)


def image_sizes(spec: TensorSpec) -> tuple[int, int, int, int]:
    """Batch, colours, height and width."""
    batch, a, b, c = [1, *(size or 1 for size in spec.shape or ())][-4:]
    return (batch, a, b, c) if _channel_axis(spec) == -3 else (batch, c, a, b)


def _channel_axis(spec: TensorSpec) -> int | None:
    shape = spec.shape or ()
    fitting = (axis for count in (3, 1) for axis in (-3, -1) if len(shape) in (3, 4) and shape[axis] == count)
    return next(fitting, None)


def _for(colours: int, numbers: tuple[float, ...] | float) -> Array:
    array = np.atleast_1d(np.asarray(numbers, np.float32))
    return array if colours == 3 else array.mean(keepdims=True)
