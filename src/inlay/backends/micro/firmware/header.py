"""What the header says of a file: its inputs and outputs, and the operators to register."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from inlay.bundle.manifest import StoredComponent
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.tflite.objects import Flatbuffer, Tensor
from inlay.tflite.tflm_kernels import resolver_method


@dataclass(frozen=True)
class PhotoInput:
    """real = pixel * gain + offset, for each channel."""

    description: str
    width: int
    height: int
    gains: list[float]
    offsets: list[float]


@dataclass(frozen=True)
class HeaderEdge:
    side: str  # "input" or "output"
    index: int
    tensor: Tensor
    calibrated: tuple[float, float] | None = None
    photo: PhotoInput | None = None

    @property
    def c_type(self) -> str:
        return c_type(self.tensor.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        return np.iinfo(self.tensor.dtype).min, np.iinfo(self.tensor.dtype).max


def c_type(dtype: str) -> str:
    return {"float32": "float", "float16": "uint16_t", "bool": "uint8_t"}.get(dtype, f"{dtype}_t")


def plain(text: str) -> str:
    """As much of a text of the model's as is safe in a comment."""
    return re.sub(r"[^A-Za-z0-9_ -]", "", text)


def edges_of(file: Flatbuffer, component: StoredComponent, photos: Preprocessing | None) -> list[HeaderEdge]:
    """The compilers keep the order of the inputs, which is the component's."""
    edges = []
    for index, (tensor, stored, spec) in enumerate(
        zip(file.inputs, component.inputs, component.input_specs, strict=True)
    ):
        photo = None
        if photos and photos.fits(spec) and tensor.encoding:
            _, _, height, width = image_sizes(spec)
            gains, offsets = photos.per_channel(spec)
            if spec.dtype == "uint8":  # The model takes the pixels as its own integers, which int8 holds less 128.
                scale, zero_point = tensor.encoding
                gains, offsets = gains * scale, offsets - (int(zero_point) + 128) * scale
            photo = PhotoInput(photos.describe(spec), width, height, gains.tolist(), offsets.tolist())
        edges.append(HeaderEdge("input", index, tensor, stored.calibrated, photo))
    return edges + [HeaderEdge("output", index, tensor) for index, tensor in enumerate(file.outputs)]


def registrations(file: Flatbuffer, npu_registration: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The resolver's call for each operator that has one, and the operators that have none."""
    calls = {}
    others = []
    for code, is_custom in sorted({(each.code, each.is_custom) for each in file.all_operators()}):
        method = resolver_method(code, is_custom=is_custom)
        if call := npu_registration.get(code) or (method and f"{method}()"):
            calls[code] = call
        else:
            others.append(plain(code))
    return calls, others
