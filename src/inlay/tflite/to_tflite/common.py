"""Steps that several translations to TFLite share.

Here, as in `Writer.op`, `kind` is the name of an operator's table of options, less "Options".
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from inlay.graph.layout import Order, channels_last, fused_clamp, held_shape, read_order
from inlay.graph.operators import clamp_limits
from inlay.graph.quantized import Parameters
from inlay.graph.values import operand
from inlay.tflite.objects import Tensor
from inlay.tflite.vocabulary import FUSED_CLAMPS
from inlay.tflite.writer import Writer

NHWC = channels_last(4)
# TensorFlow Lite Micro aborts if the scale of a sum is more than this many times below those of its operands, as it is
# when the sum is always 0. The keys are widths in bits.
_FINEST_SUM = {8: 2**18, 16: 2**13}


def first_operand(node: ir.Node, writer: Writer, encoding: Parameters | None = None) -> tuple[Tensor, Order]:
    """The node's first operand, and the order of axes in which the node reads it."""
    order = read_order(node, operand(node))
    return writer.read(operand(node), order, encoding), order


def write_requantizing(
    node: ir.Node, writer: Writer, order: Order, code: str, inputs: Sequence[Tensor], kind: str = "", **options: Any
) -> None:
    """Write an operator whose result may have any encoding, with the clamp after it if it can fuse one."""
    clamp = fused_clamp(node)
    if clamp is None:
        value = node.outputs[0]
    else:
        value = clamp.outputs[0]
    if limits := clamp_limits(clamp):
        options["fusedActivationFunction"] = FUSED_CLAMPS[limits]

    encoding = writer.encoding(value)
    if encoding and code in ("ADD", "SUB"):
        scale, zero_point = encoding
        coarsest = max(np.float32(tensor.encoding[0]) for tensor in inputs if tensor.encoding)
        encoding = max(scale, coarsest / _FINEST_SUM[writer.bits]), zero_point
    result = writer.tensor(held_shape(value, order), encoding)
    writer.op(code, inputs, result, kind, **options)
    writer.define(value, result, order)


def write_keeping_encoding(
    node: ir.Node, writer: Writer, order: Order, code: str, inputs: Sequence[Tensor], kind: str = "", **options: Any
) -> None:
    """Write an operator whose result has the encoding of its first input."""
    value = node.outputs[0]
    result = writer.like(inputs[0], held_shape(value, order))
    writer.op(code, inputs, result, kind, **options)
    writer.define(value, result, order)


def padded(writer: Writer, x: Tensor, amounts: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """`amounts` has the padding before and after each axis."""
    shape = []
    for size, (before, after) in zip(x.shape, amounts, strict=True):
        shape.append(before + size + after)
    result = writer.like(x, shape)
    filler = writer.rounded(np.asarray(fill, np.float32), x.encoding)
    zero = writer.rounded(np.zeros((), np.float32), x.encoding)
    if filler.data == zero.data:
        return writer.op("PAD", [x, writer.integers(amounts)], result, "Pad")
    return writer.op("PADV2", [x, writer.integers(amounts), filler], result, "PadV2")
