"""Read the operators that reduce or normalize along axes."""

from inlay.tflite.from_tflite.common import counted_from_the_start, graph_axis, operand_in_any_layout
from inlay.tflite.reader import Reader, Translated, real_type
from inlay.tflite.vocabulary import REDUCTIONS

REDUCTION_OP_TYPES = {code: op_type for op_type, code in REDUCTIONS.items()}
REDUCTION_OP_TYPES["REDUCE_PROD"] = "ReduceProd"
NORMALIZATION_OP_TYPES = {"L2_NORMALIZATION": "LpNormalization", "LOG_SOFTMAX": "LogSoftmax", "SOFTMAX": "Softmax"}


def normalization(reader: Reader) -> Translated:
    """These work along the channels."""
    x, channels_first = operand_in_any_layout(reader)
    beta = reader.option("beta", 1)
    if beta != 1:
        x = reader.op("Mul", x, float(beta))
    channel_axis = 1 if channels_first else -1
    result = reader.op(NORMALIZATION_OP_TYPES[reader.operator.code], x, axis=channel_axis)
    return Translated([result], channels_first)


def reduction(reader: Reader) -> Translated:
    given_axes = reader.setting(1).ravel()
    rank = len(reader.shape())
    file_axes = sorted({counted_from_the_start(axis, rank) for axis in given_axes})
    keeps_axes = bool(reader.option("keepDims"))

    # An image that loses its height and width is the same in both layouts. One that loses other axes is not.
    tensor = reader.operator.inputs[0]
    channels_first = reader.has_channels_first([tensor]) and (keeps_axes or file_axes == [1, 2])
    x = reader.value(tensor, channels_first=channels_first)
    axes = [graph_axis(axis, rank, channels_first) for axis in file_axes]
    op_type = REDUCTION_OP_TYPES[reader.operator.code]
    result = reader.op(op_type, x, axes, keepdims=int(keeps_axes), noop_with_empty_axes=1)
    return Translated([result], channels_first and keeps_axes)


def arg_max_or_min(reader: Reader) -> Translated:
    op_type = "ArgMax" if reader.operator.code == "ARG_MAX" else "ArgMin"
    index_type = real_type(reader.operator.outputs[0])
    result = reader.op(op_type, reader.operand(0), axis=reader.setting(1).item(), keepdims=0)
    if result.dtype != index_type:
        result = reader.op("Cast", result, to=index_type)
    return Translated([result])
