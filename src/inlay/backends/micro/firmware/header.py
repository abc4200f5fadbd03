"""What the header says of a file: its inputs and outputs, and the operators to register."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from inlay.bundle.manifest import StoredComponent
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing, image_sizes
from inlay.tflite.objects import Flatbuffer, Tensor
from inlay.tflite.tflm_kernels import resolver_method

_IRREGULAR_C_TYPES = {"float32": "float", "float16": "uint16_t", "bool": "uint8_t"}


@dataclass(frozen=True)
class PhotoInput:
    """An input that is a photo. In each channel, its real number is pixel * gain + offset."""

    description: str
    width: int
    height: int
    gains: list[float]
    offsets: list[float]


@dataclass(frozen=True)
class HeaderEdge:
    side: Literal["input", "output"]
    index: int
    tensor: Tensor
    calibrated: tuple[float, float] | None = None
    photo: PhotoInput | None = None
    # This says what the bytes of a camera's frame are.
    frame: str | None = None

    @property
    def c_type(self) -> str:
        return c_type(self.tensor.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        return np.iinfo(self.tensor.dtype).min, np.iinfo(self.tensor.dtype).max


def c_type(dtype: str) -> str:
    return _IRREGULAR_C_TYPES.get(dtype, f"{dtype}_t")


def safe_in_a_comment(text: str) -> str:
    """As much of a text of the model's as is safe in a comment."""
    return re.sub(r"[^A-Za-z0-9_ -]", "", text)


def edges_of(file: Flatbuffer, component: StoredComponent, photos: Preprocessing | None) -> list[HeaderEdge]:
    """The compilers keep the order of the inputs, which is the component's."""
    edges = []
    inputs = zip(file.inputs, component.inputs, component.input_specs, strict=True)
    for index, (tensor, stored, spec) in enumerate(inputs):
        frame = None
        if photos and spec.frame:
            frame = photos.describe(spec)
        edges.append(HeaderEdge("input", index, tensor, stored.calibrated, _photo_input(tensor, spec, photos), frame))
    for index, tensor in enumerate(file.outputs):
        edges.append(HeaderEdge("output", index, tensor))
    return edges


def _photo_input(tensor: Tensor, spec: TensorSpec, photos: Preprocessing | None) -> PhotoInput | None:
    if photos is None or not photos.fits(spec) or tensor.encoding is None or spec.frame:
        return None
    _, _, height, width = image_sizes(spec)
    gains, offsets = photos.per_channel(spec)
    if spec.dtype == "uint8":  # The model takes the pixels as its own integers.
        scale, zero_point = tensor.encoding
        gains = gains * scale
        offsets = offsets - (int(zero_point) - np.iinfo(tensor.dtype).min) * scale
    return PhotoInput(photos.describe(spec), width, height, gains.tolist(), offsets.tolist())


def registrations(file: Flatbuffer, npu_registration: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """The resolver's call for each operator that has one, and the operators that have none."""
    codes = {(operator.code, operator.is_custom) for operator in file.all_operators()}
    calls = {}
    without_calls = []
    for code, is_custom in sorted(codes):
        if code in npu_registration:
            calls[code] = npu_registration[code]
        elif method := resolver_method(code, is_custom=is_custom):
            calls[code] = f"{method}()"
        else:
            without_calls.append(safe_in_a_comment(code))
    return calls, without_calls
