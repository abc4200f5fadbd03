"""Read a GPTQ or AWQ checkpoint as the float matrices that its integers stand for."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError, field_validator

from inlay.errors import InputError, describe_invalid
from inlay.graph.arrays import Array, Floats
from inlay.load.models.checkpoint import SafetensorsCheckpoint

SETTING = "quantization_config"
_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_WORD_BITS = 32
# AWQ packs eight neighbouring outputs into a word, at these places.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
_NEXT_STEP = "name the bf16, fp16 or fp32 model that it was made from"


class Packing(BaseModel):
    quant_method: Literal["gptq", "awq"]
    bits: Literal[2, 3, 4, 8]
    checkpoint_format: Literal["gptq", "gptq_v2", "gemm"] = "gptq"
    version: str = "gemm"

    @field_validator("quant_method", "checkpoint_format", "version", mode="before")
    @classmethod
    def _in_any_case(cls, given: object) -> str:
        return str(given).lower()

    @property
    def is_awq(self) -> bool:
        return self.quant_method == "awq"


def packing_of(config: Mapping[str, Any], where: str) -> Packing | None:
    if not config.get(SETTING):
        return None
    try:
        packing = Packing.model_validate(config[SETTING])
    except ValidationError as error:
        raise _unreadable(where, describe_invalid(error)) from None
    if packing.is_awq and (packing.version != "gemm" or packing.bits != 4):
        raise _unreadable(where, 'AWQ is read only at 4 bits, in the "gemm" layout')
    return packing


def _unreadable(where: str, fault: str) -> InputError:
    return InputError(f'{where} is quantized in a way that Inlay cannot read: in its "{SETTING}", {fault}.', _NEXT_STEP)


def is_packed(name: str) -> bool:
    return name.rpartition(".")[2] in _PARTS


class PackedCheckpoint:
    """`biased` are the ends of the names of the modules that should have a bias. Some tools save zeros for the rest."""

    def __init__(self, stored: SafetensorsCheckpoint, packing: Packing, biased: tuple[str, ...], where: str) -> None:
        self._stored = stored
        self._packing = packing
        self._where = where
        self.shapes = {name: shape for name, shape in stored.shapes.items() if not is_packed(name)}
        for name in stored.shapes:
            if not name.endswith(".qweight"):
                continue
            module = name.removesuffix(".qweight")
            self.shapes[f"{module}.weight"] = self._shape(module)
            bias = f"{module}.bias"
            if bias in self.shapes and not module.endswith(biased) and not stored.read(bias).any():
                del self.shapes[bias]

    def read(self, name: str) -> Floats:
        if name in self._stored.shapes:
            return self._stored.read(name)
        module = name.removesuffix(".weight")
        packing = self._packing
        packed_codes = self._stored.stored(f"{module}.qweight")
        packed_zero_points = self._stored.stored(f"{module}.qzeros")
        if packed_codes.dtype != np.int32 or packed_zero_points.dtype != np.int32:
            raise self._damaged(module)

        # The codes become [inputs, outputs]. AWQ packs them along the outputs, and GPTQ along the inputs.
        zero_points = self._unpacked(packed_zero_points)
        if packing.is_awq:
            codes = self._unpacked(packed_codes)
        else:
            codes = self._unpacked(packed_codes.T).T
            if packing.checkpoint_format == "gptq":  # The first format stores each zero point one too low.
                zero_points = (zero_points + 1) & (2**packing.bits - 1)

        groups = self._group_of_inputs(module, len(codes), len(zero_points))
        scales = self._stored.read(f"{module}.scales")
        weights = (codes.astype(np.float32) - zero_points[groups]) * scales[groups]
        return np.ascontiguousarray(weights.T)

    def read_columns(self, name: str, columns: slice) -> Floats:
        if name in self._stored.shapes:
            return self._stored.read_columns(name, columns)
        return self.read(name)[:, columns]

    def _group_of_inputs(self, module: str, inputs: int, group_count: int) -> Array:
        """The group whose scale and zero point each input has. Groups are runs of inputs unless `g_idx` says others."""
        if f"{module}.g_idx" not in self._stored.shapes:
            group_size = math.ceil(inputs / group_count)
            return np.arange(inputs) // group_size
        groups = self._stored.stored(f"{module}.g_idx")
        if groups.dtype.kind != "i" or groups.shape != (inputs,) or groups.min() < 0 or groups.max() >= group_count:
            raise self._damaged(module)
        return groups

    def _shape(self, module: str) -> tuple[int, int]:
        """The float matrix's outputs and inputs, from the shapes of its packed tensors."""
        codes_shape = self._stored.shapes.get(f"{module}.qweight", ())
        zero_points_shape = self._stored.shapes.get(f"{module}.qzeros", ())
        scales_shape = self._stored.shapes.get(f"{module}.scales", ())
        for shape in (codes_shape, zero_points_shape, scales_shape):
            if len(shape) != 2 or 0 in shape:
                raise self._damaged(module)

        group_count, outputs = scales_shape
        bits = self._packing.bits
        output_words = outputs * bits / _WORD_BITS
        inputs: float
        if self._packing.is_awq:
            inputs = codes_shape[0]
            codes_fit = codes_shape[1] == output_words
        else:
            inputs = codes_shape[0] * _WORD_BITS / bits
            codes_fit = codes_shape[1] == outputs and inputs.is_integer()
        if not codes_fit or zero_points_shape != (group_count, output_words):
            raise self._damaged(module)
        return outputs, int(inputs)

    def _unpacked(self, words: Array) -> Array:
        """Each row is one stream of bits, from the lowest of its first word."""
        bits = np.unpackbits(np.ascontiguousarray(words, "<i4").view(np.uint8), axis=1, bitorder="little")
        codes = np.packbits(bits.reshape(len(words), -1, self._packing.bits), axis=2, bitorder="little")
        if self._packing.is_awq:
            codes = codes.reshape(len(words), -1, len(_AWQ_PLACES))[..., _AWQ_PLACES]
        return codes.reshape(len(words), -1)

    def _damaged(self, module: str) -> InputError:
        return InputError(
            f'the packed tensors of "{module}" in {self._where} do not fit each other at {self._packing.bits} bits.',
            _NEXT_STEP,
        )
