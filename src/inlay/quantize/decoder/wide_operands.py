"""Keep 16 bits on both sides of a product of two activations.

An NPU multiplies by 8 bits. Qualcomm's provider takes a right side of 16, and rounds it to 8 without a word. So that
side is cut into its high byte and the rest, and each gets a product of its own.
"""

import onnx_ir as ir

from inlay.graph.builder import GraphBuilder
from inlay.graph.encodings import Encoding
from inlay.graph.values import name_of, operand
from inlay.quantize.decoder.names import whole_of

# The product with the rest is only the error of the other, so it needs this share of the whole one's range.
_REST_RANGE = 1 / 8


def split_wide_operands(graph: ir.Graph, encodings: dict[str, Encoding]) -> None:
    """Change the graph in place, and add the new tensors' encodings."""
    builder = GraphBuilder(graph)
    split: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    for node in list(graph):
        if node.op_type != "MatMul":
            continue
        right = operand(node, 1)
        encoding = encodings.get(whole_of(name_of(right)))
        if right.is_initializer() or encoding is None or encoding.bits == 8:
            continue
        if right not in split:
            split[right] = _bytes_of(builder, right, encodings)
        high, rest = split[right]

        product = node.outputs[0]
        peak = _peak(encodings[whole_of(name_of(product))])
        coarse = builder.op("MatMul", f"{product.name}#coarse", operand(node), high)
        fine_name = _derived(product, "fine", Encoding.centred_uint16(_REST_RANGE * peak), encodings)
        total = builder.op("Add", name_of(product), coarse, builder.op("MatMul", fine_name, operand(node), rest))
        product.replace_all_uses_with(total)
        graph.remove(node, safe=True)
    if split:
        graph.sort()


def _bytes_of(builder: GraphBuilder, value: ir.Value, encodings: dict[str, Encoding]) -> tuple[ir.Value, ir.Value]:
    """The rest is taken from what the chip has made of the high byte, so it does not matter how that rounds."""
    of_high = Encoding.centred_uint8(_peak(encodings[whole_of(name_of(value))]))
    step = float(of_high.scale)
    of_widened = Encoding(of_high.scale / 256, Encoding.centred_uint16(step).zero_point)
    high = builder.op("Identity", _derived(value, "high", of_high, encodings), value)
    widened = builder.op("Identity", _derived(value, "widened", of_widened, encodings), high)
    left_over = builder.op("Sub", _derived(value, "left_over", of_widened, encodings), value, widened)
    return high, builder.op("Identity", _derived(value, "rest", Encoding.centred_uint8(step), encodings), left_over)


def _derived(value: ir.Value, kind: str, encoding: Encoding, encodings: dict[str, Encoding]) -> str:
    """Name a tensor that is made of this one, and give it an encoding."""
    whole, mark, piece = name_of(value).partition("#")
    encodings[f"{whole}.{kind}"] = encoding
    return f"{whole}.{kind}{mark}{piece}"


def _peak(encoding: Encoding) -> float:
    low, high = encoding.span
    return max(-low, high)
