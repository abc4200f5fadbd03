"""The scale and zero point that hold a tensor's range in integers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.quantized import Parameters, as_unsigned
from inlay.graph.ranges import Range

_NARROWEST_RANGE = 1e-6


def _unsigned_integer(bits: int, number: int) -> np.integer[Any]:
    if bits == 8:
        return np.uint8(number)
    return np.uint16(number)


@dataclass(frozen=True)
class Encoding:
    """real = scale * (integer - zero_point). The zero point's type is the tensor's."""

    scale: np.float32
    zero_point: np.integer[Any]

    @classmethod
    def unsigned(cls, bits: int, low: float, high: float) -> Encoding:
        """An encoding of the range, which is first widened to include zero."""
        low = min(low, 0.0)
        high = max(high, 0.0)
        scale = max(high - low, _NARROWEST_RANGE) / (2**bits - 1)
        zero_point = round(-low / scale)
        return cls(np.float32(scale), _unsigned_integer(bits, zero_point))

    @classmethod
    def uint16(cls, low: float, high: float) -> Encoding:
        return cls.unsigned(16, low, high)

    @classmethod
    def signed(cls, bits: int, peak: float) -> Encoding:
        scale = max(peak, _NARROWEST_RANGE) / (2 ** (bits - 1) - 1)
        if bits == 8:
            return cls(np.float32(scale), np.int8(0))
        return cls(np.float32(scale), np.int16(0))

    @classmethod
    def for_whole_numbers(cls, bits: int, low: float, high: float) -> Encoding | None:
        """An encoding that holds every whole number of the range exactly, or None if they do not fit."""
        middle = 2 ** (bits - 1)
        peak = max(-low, high)
        if bits == 16 and peak < middle / 16:
            return cls(np.float32(1 / 16), _unsigned_integer(bits, middle))
        if peak < middle:
            return cls(np.float32(1), _unsigned_integer(bits, middle))
        if low >= 0 and high < 2**bits:
            return cls(np.float32(1), _unsigned_integer(bits, 0))
        return None

    @classmethod
    def centred_uint8(cls, peak: float) -> Encoding:
        return cls(np.float32(peak / 127), np.uint8(128))

    @classmethod
    def centred_uint16(cls, peak: float) -> Encoding:
        return cls(np.float32(max(peak, _NARROWEST_RANGE) / 32767), np.uint16(32768))

    @classmethod
    def of_numbers(cls, scale: float, zero_point: int, bits: int) -> Encoding:
        return cls(np.float32(scale), np.dtype(f"uint{bits}").type(zero_point))

    def as_unsigned(self) -> Encoding:
        """The same real numbers, in unsigned integers."""
        return Encoding(self.scale, as_unsigned(np.array([self.zero_point]))[0])

    @property
    def numbers(self) -> tuple[float, int, int]:
        """An unsigned encoding, as JSON holds it."""
        return float(self.scale), int(self.zero_point), self.bits

    @property
    def parameters(self) -> Parameters:
        return self.scale, self.zero_point

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.zero_point.dtype)

    @property
    def bits(self) -> int:
        return self.dtype.bitwidth

    @property
    def span(self) -> Range:
        limits = np.iinfo(self.zero_point.dtype)
        zero = int(self.zero_point)
        return Range(float(self.scale) * (limits.min - zero), float(self.scale) * (limits.max - zero))

    def quantize(self, array: Floats) -> Array:
        steps = np.rint(array / self.scale) + int(self.zero_point)
        limits = np.iinfo(self.zero_point.dtype)
        return np.asarray(np.clip(steps, limits.min, limits.max), self.zero_point.dtype)
