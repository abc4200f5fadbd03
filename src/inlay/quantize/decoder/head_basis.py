"""A square matrix before the head, which takes over the directions that all of the head's outputs share.

What is left of the head after it is smaller, and gets finer steps.
"""

import numpy as np

from inlay.graph.arrays import Floats
from inlay.graph.encodings import Encoding
from inlay.models.config import DecoderConfig
from inlay.models.decoder import HEAD_BASIS, HEAD_WEIGHT, IN_HEAD_BASIS
from inlay.models.rotation import Rotation
from inlay.quantize.decoder.layerwise import MeasuredLayer
from inlay.quantize.decoder.quantized_layer import QuantizedLayer
from inlay.quantize.encodings import HEADROOM
from inlay.quantize.rounding import round_weight

# A narrower head would gain less from a basis of its own than that costs in bits.
_LEAST_OUTPUTS_AN_INPUT = 16
# 0.5 would make every direction of the weights one size, at the cost of the loudest inputs.
_BASIS_POWER = 0.35
_QUIETEST_DIRECTION = 1e-3


def is_worth_its_bits(config: DecoderConfig) -> bool:
    return config.vocab_size >= _LEAST_OUTPUTS_AN_INPUT * config.hidden_size


def add_basis(quantized: QuantizedLayer, weights: dict[str, Floats], measured: MeasuredLayer) -> None:
    """The basis is rounded first, so that the head makes up for its error."""
    quantized.wide[HEAD_BASIS] = round_weight(_basis(weights[HEAD_WEIGHT]), 1)
    basis = quantized.wide[HEAD_BASIS].real()
    weights[HEAD_WEIGHT] = np.linalg.inv(basis) @ weights[HEAD_WEIGHT]
    normed, logits = measured.products[HEAD_WEIGHT]
    measured.products[HEAD_WEIGHT] = (IN_HEAD_BASIS, logits)
    rebased: list[Floats] = [rows @ basis for rows in measured.inputs.pop(normed)]
    measured.inputs[IN_HEAD_BASIS] = rebased
    peak = max(float(np.abs(rows).max()) for rows in rebased)
    quantized.encodings[IN_HEAD_BASIS] = Encoding.centred_uint16(HEADROOM * peak)


def _basis(head: Floats) -> Floats:
    """`head` is [inputs, outputs]."""
    sizes, directions = np.linalg.eigh(head @ head.T)
    sizes = np.maximum(sizes / (sizes.mean() + 1e-30), _QUIETEST_DIRECTION)
    basis: Floats = (directions * sizes**_BASIS_POWER) @ directions.T
    # Without a rotation its diagonal would dwarf the rest, and take all of its bits.
    return Rotation(len(basis))(basis)
