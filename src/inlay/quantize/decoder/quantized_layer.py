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
    products: dict[str, tuple[str, str]] = field(default_factory=dict)  # the tensors that each matrix reads and makes
    token_peaks: dict[str, Floats] = field(default_factory=dict)  # each calibration token's, by tensor
    channel_peaks: dict[str, Floats] = field(default_factory=dict)  # each neuron's, in the products that make them
    cache_peaks: Floats = field(default_factory=lambda: np.empty(0, np.float32))  # by which the cache was balanced

    def to_arrays(self) -> dict[str, Array]:
        encodings = {name: encoding.numbers for name, encoding in self.encodings.items()}
        notes = json.dumps([encodings, self.mask_depth, self.products])
        arrays = {"notes": np.array(notes.encode()), "sample": self.sample, "cache_peaks": self.cache_peaks}
        arrays |= {f"token_peaks {name}": peaks for name, peaks in self.token_peaks.items()}
        arrays |= {f"channel_peaks {name}": peaks for name, peaks in self.channel_peaks.items()}
        for name, weight in self.wide.items():
            arrays |= {f"wide {name}": weight.integers, f"wide_scales {name}": weight.scale}
        for name, weight in self.narrow.items():
            packed = pack_nibbles(weight.integers.ravel() + np.int8(8))
            arrays |= {f"narrow {name}": packed, f"narrow_scales {name}": weight.scale}
        return arrays | {f"vector {name}": vector for name, vector in self.vectors.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> QuantizedLayer:
        encodings, mask_depth, products = json.loads(arrays["notes"].item())
        layer = cls(
            encodings={name: Encoding.of_numbers(*numbers) for name, numbers in encodings.items()},
            vectors=_of_kind(arrays, "vector"),
            sample=arrays["sample"],
            mask_depth=mask_depth,
            products={name: tuple(tensors) for name, tensors in products.items()},
            token_peaks=_of_kind(arrays, "token_peaks"),
            channel_peaks=_of_kind(arrays, "channel_peaks"),
            cache_peaks=arrays["cache_peaks"],
        )
        for name, integers in _of_kind(arrays, "wide").items():
            layer.wide[name] = QuantizedWeight.symmetric(integers, arrays[f"wide_scales {name}"], 1)
        for name, packed in _of_kind(arrays, "narrow").items():
            wide = layer.wide[name].integers
            integers = unpack(packed, 4)[: wide.size].reshape(wide.shape).view(np.int8) - 8
            layer.narrow[name] = QuantizedWeight.symmetric(integers, arrays[f"narrow_scales {name}"], 1)
        return layer


def _of_kind(arrays: Mapping[str, Array], wanted: str) -> dict[str, Array]:
    return {key.partition(" ")[2]: array for key, array in arrays.items() if key.startswith(f"{wanted} ")}
