"""The kernels of TensorFlow Lite Micro (TFLM), which runs whatever stays on a microcontroller's CPU.

A differential test holds these tables to the library.
"""

from inlay.tflite.objects import Operator
from inlay.tflite.state import LSTM, VARIABLE_OPERATORS
from inlay.tflite.vocabulary import DETECTION, LAYERS

# One CONCATENATION takes this many tensors at most.
MOST_JOINED = 10
_NO_INT8 = "CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG ROUND SIN SQRT SQUARE"
_UP_TO_INT8 = (
    "ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE DIV ELU EMBEDDING_LOOKUP GATHER GATHER_ND "
    "HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD NEG REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND "
    "SPACE_TO_DEPTH SVDF ZEROS_LIKE"
)
_UP_TO_INT16 = (
    "ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION DYNAMIC_UPDATE_SLICE EQUAL EXPAND_DIMS FILL GREATER "
    "GREATER_EQUAL LEAKY_RELU LESS LESS_EQUAL LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MUL NOT_EQUAL PACK PAD PADV2 "
    "PRELU RELU RELU6 RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SLICE SOFTMAX SPLIT SPLIT_V SQUARED_DIFFERENCE "
    "STRIDED_SLICE SUB SUM TANH TRANSPOSE UNPACK"
)
_ANY_TYPE = (
    "BROADCAST_ARGS BROADCAST_TO DEQUANTIZE IF LOGICAL_AND LOGICAL_NOT LOGICAL_OR QUANTIZE REDUCE_ALL RESHAPE "
    "REVERSE_V2 SHAPE SQUEEZE WHILE"
)
# The types that each builtin operator takes for a quantized activation.
QUANTIZED_TYPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(_NO_INT8.split(), ()),
    **dict.fromkeys(_UP_TO_INT8.split(), ("int8",)),
    **dict.fromkeys((*_UP_TO_INT16.split(), *LAYERS, LSTM), ("int8", "int16")),
    **dict.fromkeys((*_ANY_TYPE.split(), *VARIABLE_OPERATORS), ("int8", "int16", "int32", "uint8")),
}
_SIGNAL = (
    "Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction FilterBankSquareRoot Framer "
    "Irfft OverlapAdd PCAN Rfft Stacker Window"
)
# The custom operators that come with it, each with its resolver's method.
CUSTOM_METHODS = {
    DETECTION: "AddDetectionPostprocess",
    "CIRCULAR_BUFFER": "AddCircularBuffer",
    "TFLM_DECODE": "AddDecode",
    **{f"Signal{name}": f"Add{name}" for name in _SIGNAL.split()},
}
# The resolver names a builtin operator's method after it, but for these.
_IRREGULAR_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    LSTM: "AddUnidirectionalSequenceLSTM",
}


def resolver_method(code: str, *, is_custom: bool) -> str | None:
    """The method of `MicroMutableOpResolver` that registers the operator, if there is one."""
    if is_custom:
        return CUSTOM_METHODS.get(code)
    if code not in QUANTIZED_TYPES:
        return None
    if code in _IRREGULAR_METHODS:
        return _IRREGULAR_METHODS[code]
    return "Add" + code.title().replace("_", "")


def is_users_own(operator: Operator) -> bool:
    """Whether it is a custom operator for which the firmware must bring a kernel."""
    return operator.is_custom and operator.code not in CUSTOM_METHODS and not operator.is_for_an_npu


def what_is_lacking(operator: Operator) -> str | None:
    """The kernel that the operator needs and TFLM does not have, such as "int8 EXP".

    A custom operator's own kernel is taken to be there.
    """
    if operator.is_custom and operator.code != DETECTION:
        return None
    if not operator.is_custom and operator.code not in QUANTIZED_TYPES:
        return operator.code
    if operator.code == "CONCATENATION" and len(operator.inputs) > MOST_JOINED:
        return f"CONCATENATION of more than {MOST_JOINED} tensors"
    supported_types = QUANTIZED_TYPES.get(operator.code, ())
    for tensor in operator.activations:
        if tensor.scale is not None and tensor.dtype not in supported_types:
            return f"{tensor.dtype} {operator.code}"
    return None
