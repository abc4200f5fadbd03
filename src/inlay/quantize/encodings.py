"""What the choice of an activation's scale and zero point goes by, on any chip."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from inlay.graph.encodings import Encoding
from inlay.graph.operators import MOVES_DATA
from inlay.graph.ranges import Range
from inlay.graph.values import name_of, operands
from inlay.results import Precision

# Real inputs go beyond the few thousand tokens of calibration. At 16 bits, clipping costs far more than half a bit.
HEADROOM = 1.5
# exp(-20) is far below one step of a 16-bit probability, even summed over a long row.
MASK_MARGIN = 20.0
ACTIVATION_BITS: dict[Precision, int] = {"w8a8": 8, "w8a16": 16}
# NPUs write the results of these operators in one encoding only.
_FIXED_RANGES: dict[str, tuple[float, float]] = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}


def with_headroom(seen: Range) -> Range:
    return Range(seen.low * HEADROOM, seen.high * HEADROOM)


def fixed_encoding(node: ir.Node | None, bits: int) -> Encoding | None:
    """The unsigned encoding of the node's result, if its operator has only one."""
    if node is None or node.op_type not in _FIXED_RANGES:
        return None
    low, high = _FIXED_RANGES[node.op_type]
    steps = 2**bits / (high - low)
    zero_point = np.dtype(f"uint{bits}").type(-low * steps)
    return Encoding(np.float32(1 / steps), zero_point)


def complete_at_16_bits(
    nodes: Iterable[ir.Node], ranges: Mapping[str, Range], settled: Mapping[str, Encoding]
) -> dict[str, Encoding]:
    """The `settled` encodings, and one for every other result of the nodes. Moving data keeps an encoding."""
    encodings = dict(settled)
    for node in nodes:
        operand_encodings = {encodings[name_of(value)] for value in operands(node) if name_of(value) in encodings}
        only_moves = node.op_type in MOVES_DATA or node.op_type == "Concat"
        forced: Encoding | None
        if only_moves and len(operand_encodings) == 1:
            forced = operand_encodings.pop()
        else:
            forced = fixed_encoding(node, 16)
        for value in node.outputs:
            name = name_of(value)
            if name not in encodings:
                encodings[name] = forced or Encoding.uint16(*with_headroom(ranges[name]))
    return encodings
