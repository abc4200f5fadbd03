"""Read the operators that work on each element alone, and so in any layout."""

from inlay.tflite.from_tflite.common import (
    clamped,
    operand_in_any_layout,
    operands_in_any_layout,
    with_fused_activation,
)
from inlay.tflite.reader import Reader, Translated, real_type
from inlay.tflite.vocabulary import BINARY, CLAMP_LIMITS, UNARY

_UNARY_OP_TYPES = {code: op_type for op_type, code in UNARY.items()}
_UNARY_OP_TYPES |= {"DEQUANTIZE": "Identity", "NEG": "Neg", "QUANTIZE": "Identity"}
UNARY_CODES = (*_UNARY_OP_TYPES, *CLAMP_LIMITS, "CAST", "GELU", "LEAKY_RELU", "RSQRT", "SQUARE")

BINARY_OP_TYPES = {code: op_type for op_type, code in BINARY.items()}
BINARY_OP_TYPES |= {"ADD_N": "Sum", "POW": "Pow"}


def unary(reader: Reader) -> Translated:
    x, channels_first = operand_in_any_layout(reader)
    code = reader.operator.code
    if code == "CAST":
        result = reader.op("Cast", x, to=real_type(reader.operator.outputs[0]))
    elif code == "GELU":
        approximate = "tanh" if reader.option("approximate") else "none"
        result = reader.op("Gelu", x, approximate=approximate)
    elif code == "LEAKY_RELU":
        result = reader.op("LeakyRelu", x, alpha=float(reader.option("alpha")))
    elif code == "RSQRT":
        result = reader.op("Pow", x, -0.5)
    elif code == "SQUARE":
        result = reader.op("Mul", x, x)
    elif code in CLAMP_LIMITS:
        result = clamped(reader, x, CLAMP_LIMITS[code])
    else:
        result = reader.op(_UNARY_OP_TYPES[code], x)
    return Translated([result], channels_first)


def binary(reader: Reader) -> Translated:
    operands, channels_first = operands_in_any_layout(reader)
    result = reader.op(BINARY_OP_TYPES[reader.operator.code], *operands)
    return Translated([with_fused_activation(reader, result)], channels_first)


def squared_difference(reader: Reader) -> Translated:
    operands, channels_first = operands_in_any_layout(reader)
    difference = reader.op("Sub", *operands)
    return Translated([reader.op("Mul", difference, difference)], channels_first)
