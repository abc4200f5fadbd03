"""What quantizing one layer for the NPU leaves in the build cache."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import unpack
from inlay.quantize.encodings import Encoding


class Rounded(NamedTuple):
    codes: Array  # int8 [inputs, outputs]
    scales: Floats  # [outputs]

    def outputs(self, which: range) -> Rounded:
        return Rounded(self.codes[:, which.start : which.stop], self.scales[which.start : which.stop])

    def real(self) -> Floats:
        return self.codes * self.scales


@dataclass
class NpuStep:
    """A 4-bit build holds each matrix at both widths, so that the budget can be spent, or changed, afterwards."""

    encodings: dict[str, Encoding]
    wide: dict[str, Rounded] = field(default_factory=dict)
    narrow: dict[str, Rounded] = field(default_factory=dict)
    vectors: dict[str, Floats] = field(default_factory=dict)
    sample: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # some of the stream that it reads
    mask_value: float = 0.0

    def arrays(self) -> dict[str, Array]:
        encodings = {
            name: (float(each.scale), int(each.zero_point), each.bits) for name, each in self.encodings.items()
        }
        arrays = {"notes": np.array(json.dumps([encodings, self.mask_value]).encode()), "sample": self.sample}
        for name, (codes, scales) in self.wide.items():
            arrays |= {f"wide {name}": codes, f"wide_scales {name}": scales}
        for name, (codes, scales) in self.narrow.items():
            arrays |= {f"narrow {name}": _packed(codes), f"narrow_scales {name}": scales}
        return arrays | {f"vector {name}": vector for name, vector in self.vectors.items()}

    @classmethod
    def of(cls, arrays: Mapping[str, Array]) -> NpuStep:
        def kind(wanted: str) -> dict[str, Array]:
            return {key.partition(" ")[2]: array for key, array in arrays.items() if key.startswith(f"{wanted} ")}

        listed, mask_value = json.loads(arrays["notes"].item())
        encodings = {
            name: Encoding(np.float32(scale), (np.uint8 if bits == 8 else np.uint16)(zero))
            for name, (scale, zero, bits) in listed.items()
        }
        wide = {name: Rounded(codes, arrays[f"wide_scales {name}"]) for name, codes in kind("wide").items()}
        narrow = {
            name: Rounded(_unpacked(packed, wide[name].codes.shape), arrays[f"narrow_scales {name}"])
            for name, packed in kind("narrow").items()
        }
        return cls(encodings, wide, narrow, kind("vector"), arrays["sample"], mask_value)


def _packed(codes: Array) -> Array:
    flat = np.append((codes + 8).view(np.uint8), np.zeros(codes.size % 2, np.uint8))
    packed: Array = flat[0::2] | (flat[1::2] << 4)
    return packed


def _unpacked(packed: Array, shape: tuple[int, ...]) -> Array:
    codes: Array = unpack(packed, 4)[: shape[0] * shape[1]].reshape(shape).view(np.int8) - 8
    return codes
