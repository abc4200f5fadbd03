"""Read a GPTQ or AWQ checkpoint as the float matrices that its integers stand for."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError, field_validator

from inlay.errors import InputError, describe_invalid
from inlay.graph.arrays import Array, Floats
from inlay.load.models.checkpoint import SafetensorsCheckpoint

SETTING = "quantization_config"
_PARTS = ("qweight", "qzeros", "scales", "g_idx")
_WORD = 32
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring outputs, in their word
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
        fault = describe_invalid(error)
    else:
        if not packing.is_awq or (packing.version, packing.bits) == ("gemm", 4):
            return packing
        fault = 'AWQ is read only at 4 bits, in the "gemm" layout'
    raise InputError(f'{where} is quantized in a way that Inlay cannot read: in its "{SETTING}", {fault}.', _NEXT_STEP)


def is_packed(name: str) -> bool:
    return name.rpartition(".")[2] in _PARTS


class PackedCheckpoint:
    """`biased` are the ends of the names of the modules that should have a bias. Some tools save zeros for the rest."""

    def __init__(self, stored: SafetensorsCheckpoint, packing: Packing, biased: tuple[str, ...], where: str) -> None:
        self._stored = stored
        self._packing = packing
        self._where = where
        self.shapes = {name: shape for name, shape in stored.shapes.items() if not is_packed(name)}
        for module in (name.removesuffix(".qweight") for name in stored.shapes if name.endswith(".qweight")):
            self.shapes[f"{module}.weight"] = self._shape(module)
            bias = f"{module}.bias"
            if bias in self.shapes and not module.endswith(biased) and not stored.read(bias).any():
                del self.shapes[bias]

    def read(self, name: str) -> Floats:
        if name in self._stored.shapes:
            return self._stored.read(name)
        module = name.removesuffix(".weight")
        packing = self._packing
        codes, zeros = (self._stored.stored(f"{module}.{part}") for part in ("qweight", "qzeros"))
        if codes.dtype != np.int32 or zeros.dtype != np.int32:
            raise self._damaged(module)
        zeros = self._unpacked(zeros)
        codes = self._unpacked(codes) if packing.is_awq else self._unpacked(codes.T).T
        if not packing.is_awq and packing.checkpoint_format == "gptq":  # The first format stores each one too low.
            zeros = (zeros + 1) & (2**packing.bits - 1)
        groups = np.arange(len(codes)) // -(-len(codes) // len(zeros))
        if f"{module}.g_idx" in self._stored.shapes:
            groups = self._stored.stored(f"{module}.g_idx")
        if groups.dtype.kind != "i" or groups.shape != (len(codes),) or groups.min() < 0 or groups.max() >= len(zeros):
            raise self._damaged(module)
        real = (codes.astype(np.float32) - zeros[groups]) * self._stored.read(f"{module}.scales")[groups]
        return np.ascontiguousarray(real.T)

    def _shape(self, module: str) -> tuple[int, int]:
        shapes = [self._stored.shapes.get(f"{module}.{part}", ()) for part in _PARTS[:3]]
        if any(len(shape) != 2 or 0 in shape for shape in shapes):
            raise self._damaged(module)
        codes, zeros, (groups, outputs) = shapes
        bits = self._packing.bits
        inputs = codes[0] if self._packing.is_awq else codes[0] * _WORD / bits
        words = outputs * bits / _WORD
        if zeros != (groups, words) or codes[1] != (words if self._packing.is_awq else outputs) or inputs % 1:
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
