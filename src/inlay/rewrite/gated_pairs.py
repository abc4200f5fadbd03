"""Scale the channels between a Conv and a depthwise Conv, across a SiLU or a HardSwish.

Both are x * gate(x), and only the first x can take a factor. So the gate gets a small layer that undoes it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from inlay.graph.arrays import Floats
from inlay.graph.operators import is_depthwise, silu_input
from inlay.graph.values import KEPT, attributes, made_by, operand, optional, privately_made_by, weights
from inlay.rewrite.editor import Editor
from inlay.rewrite.patterns import free_weight

# This key marks the layers that were added, in their `meta`. They serve only 8 bits, and at 16 a compiler may crash.
ONLY_FOR_8_BITS = "only_for_8_bits"


@dataclass(frozen=True)
class GatedPair:
    source: ir.Node
    activation: ir.Node
    reader: ir.Node

    @classmethod
    def ending_at(cls, reader: ir.Node) -> GatedPair | None:
        if not is_depthwise(reader) or free_weight(reader.inputs[1]) is None:
            return None
        activation = made_by(operand(reader), "HardSwish", "Mul")
        if activation is None:
            return None
        if activation.op_type == "HardSwish":
            source = privately_made_by(operand(activation), "Conv")
        else:
            source = _conv_of_a_silu(activation)
        if source is None or any(free_weight(value) is None for value in source.inputs[1:] if value):
            return None
        return cls(source, activation, reader)

    def divided(self, divisors: Floats, edit: Editor) -> ir.Value:
        """The activation's result, from a tensor in which each channel is divided so, and a layer that undoes that."""
        kernel = weights(self.source.inputs[1])
        by_channel = divisors.reshape(-1, *[1] * (kernel.ndim - 1))
        constants = [kernel / by_channel]
        if optional(self.source, 2) is not None:
            constants.append(weights(self.source.inputs[2]) / divisors)
        x = edit.op("Conv", operand(self.source), *constants, **attributes(self.source))

        if self.activation.op_type == "HardSwish":
            gate = edit.op("Clip", _scaled(x, by_channel / 6, 0.5, edit), 0.0, 1.0)
        else:
            gate = edit.op("Sigmoid", _scaled(x, by_channel, 0, edit))
        return _scaled(edit.op("Mul", x, gate), by_channel, 0, edit)


def _scaled(x: ir.Value, factors: Floats, offset: float, edit: Editor) -> ir.Value:
    """A depthwise Conv has a scale for each of its factors, and takes an NPU fewer cycles than a Mul."""
    result = edit.op("Conv", x, factors, np.full(len(factors), offset, np.float32), group=len(factors))
    layer = result.producer()
    assert layer is not None
    layer.meta[ONLY_FOR_8_BITS] = True
    return result


def read_before_undoing(reader: ir.Node, edit: Editor) -> ir.Value:
    """After `divided`, let the depthwise layer undo the factors itself. The other layer stays for any other reader."""
    undoing = operand(reader).producer()
    assert undoing is not None
    larger = weights(reader.inputs[1]) * weights(undoing.inputs[1])
    return edit.op("Conv", operand(undoing), larger, *reader.inputs[2:], **attributes(reader))


def _conv_of_a_silu(product: ir.Node) -> ir.Node | None:
    """The Conv whose result only this SiLU reads."""
    x = silu_input(product)
    if x is None or x.is_graph_output() or x.meta.get(KEPT) or len(x.consumers()) != 2:
        return None
    return made_by(x, "Conv")
