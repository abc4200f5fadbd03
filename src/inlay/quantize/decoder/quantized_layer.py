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
    # These are the matrices, [inputs, outputs], at 8 bits and at 4.
    wide: dict[str, QuantizedWeight] = field(default_factory=dict)
    narrow: dict[str, QuantizedWeight] = field(default_factory=dict)
    # These are all the other weights, which are still floats.
    vectors: dict[str, Floats] = field(default_factory=dict)
    # These are the arrays of the layer's table on the host, by their names in the store.
    tables: dict[str, Array] = field(default_factory=dict)
    # This is some of the stream that the layer reads.
    sample: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    mask_depth: float = 0.0
    # These are the tensors that each matrix reads and makes.
    products: dict[str, tuple[str, str]] = field(default_factory=dict)
    # These are the peaks of each calibration token in some tensors, and of each neuron in the products that make it.
    token_peaks: dict[str, Floats] = field(default_factory=dict)
    channel_peaks: dict[str, Floats] = field(default_factory=dict)
    # The layer's states were balanced by these.
    state_peaks: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    def to_arrays(self) -> dict[str, Array]:
        encodings = {name: encoding.numbers for name, encoding in self.encodings.items()}
        notes = json.dumps([encodings, self.mask_depth, self.products])
        arrays = {"notes": np.array(notes.encode()), "sample": self.sample, "state_peaks": self.state_peaks}
        for name, peaks in self.token_peaks.items():
            arrays[f"token_peaks {name}"] = peaks
        for name, peaks in self.channel_peaks.items():
            arrays[f"channel_peaks {name}"] = peaks
        for name, weight in self.wide.items():
            arrays[f"wide {name}"] = weight.integers
            arrays[f"wide_scales {name}"] = weight.scale
        for name, weight in self.narrow.items():
            arrays[f"narrow {name}"] = pack_nibbles(weight.integers.ravel() + np.int8(8))
            arrays[f"narrow_scales {name}"] = weight.scale
        for name, vector in self.vectors.items():
            arrays[f"vector {name}"] = vector
        for name, table in self.tables.items():
            arrays[f"table {name}"] = table
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> QuantizedLayer:
        encodings, mask_depth, products = json.loads(arrays["notes"].item())
        layer = cls(
            encodings={name: Encoding.of_numbers(*numbers) for name, numbers in encodings.items()},
            vectors=_of_kind(arrays, "vector"),
            tables=_of_kind(arrays, "table"),
            sample=arrays["sample"],
            mask_depth=mask_depth,
            products={name: tuple(tensors) for name, tensors in products.items()},
            token_peaks=_of_kind(arrays, "token_peaks"),
            channel_peaks=_of_kind(arrays, "channel_peaks"),
            state_peaks=arrays["state_peaks"],
        )
        for name, integers in _of_kind(arrays, "wide").items():
            layer.wide[name] = QuantizedWeight.symmetric(integers, arrays[f"wide_scales {name}"], 1)
        for name, packed in _of_kind(arrays, "narrow").items():
            wide = layer.wide[name].integers
            nibbles = unpack(packed, 4)[: wide.size]
            integers = nibbles.reshape(wide.shape).view(np.int8) - 8
            layer.narrow[name] = QuantizedWeight.symmetric(integers, arrays[f"narrow_scales {name}"], 1)
        return layer


def _of_kind(arrays: Mapping[str, Array], wanted: str) -> dict[str, Array]:
    found = {}
    for key, array in arrays.items():
        kind, _, name = key.partition(" ")
        if kind == wanted:
            found[name] = array
    return found
