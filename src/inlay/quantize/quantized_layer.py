"""One decoder layer in integers, as the build cache keeps it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import pack_nibbles, unpack
from inlay.graph.encodings import Encoding
from inlay.graph.quantized import QuantizedWeight


@dataclass
class QuantizedLayer:
    """A 4-bit build holds each matrix at both widths, so that the budget can be spent, or changed, afterwards."""

    encodings: dict[str, Encoding] = field(default_factory=dict)
    wide: dict[str, QuantizedWeight] = field(default_factory=dict)  # [inputs, outputs], at 8 bits
    narrow: dict[str, QuantizedWeight] = field(default_factory=dict)  # at 4 bits
    vectors: dict[str, Floats] = field(default_factory=dict)
    sample: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # some of the stream that it reads
    mask_depth: float = 0.0

    def to_arrays(self) -> dict[str, Array]:
        encodings = {
            name: (float(each.scale), int(each.zero_point), each.bits) for name, each in self.encodings.items()
        }
        arrays = {"notes": np.array(json.dumps([encodings, self.mask_depth]).encode()), "sample": self.sample}
        for name, weight in self.wide.items():
            arrays |= {f"wide {name}": weight.integers, f"wide_scales {name}": weight.scale}
        for name, weight in self.narrow.items():
            packed = pack_nibbles(weight.integers.ravel() + np.int8(8))
            arrays |= {f"narrow {name}": packed, f"narrow_scales {name}": weight.scale}
        return arrays | {f"vector {name}": vector for name, vector in self.vectors.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> QuantizedLayer:
        def of_kind(wanted: str) -> dict[str, Array]:
            return {key.partition(" ")[2]: array for key, array in arrays.items() if key.startswith(f"{wanted} ")}

        encodings, mask_depth = json.loads(arrays["notes"].item())
        layer = cls(vectors=of_kind("vector"), sample=arrays["sample"], mask_depth=mask_depth)
        for name, (scale, zero_point, bits) in encodings.items():
            layer.encodings[name] = Encoding(np.float32(scale), np.dtype(f"uint{bits}").type(zero_point))
        for name, integers in of_kind("wide").items():
            layer.wide[name] = QuantizedWeight.symmetric(integers, arrays[f"wide_scales {name}"], 1)
        for name, packed in of_kind("narrow").items():
            wide = layer.wide[name].integers
            integers = unpack(packed, 4)[: wide.size].reshape(wide.shape).view(np.int8) - 8
            layer.narrow[name] = QuantizedWeight.symmetric(integers, arrays[f"narrow_scales {name}"], 1)
        return layer
