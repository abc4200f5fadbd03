"""The translation of each TFLite operator into ONNX's operators.

A translation raises NotImplementedError for a form that ONNX lacks, and the operator is then passed through. It raises
ValueError for a form that only a damaged file can have.
"""

from collections.abc import Callable

from inlay.tflite.from_tflite import elementwise, layers, movement, reductions, slices
from inlay.tflite.reader import Reader, Translated

TRANSLATIONS: dict[str, Callable[[Reader], Translated]] = {
    **dict.fromkeys(elementwise.UNARY_CODES, elementwise.unary),
    **dict.fromkeys(elementwise.BINARY_OP_TYPES, elementwise.binary),
    **dict.fromkeys(reductions.REDUCTION_OP_TYPES, reductions.reduction),
    **dict.fromkeys(reductions.NORMALIZATION_OP_TYPES, reductions.normalization),
    "ARG_MAX": reductions.arg_max_or_min,
    "ARG_MIN": reductions.arg_max_or_min,
    "AVERAGE_POOL_2D": layers.pool,
    "BATCH_MATMUL": layers.batch_matmul,
    "CONCATENATION": movement.concatenation,
    "CONV_2D": layers.convolution,
    "DEPTH_TO_SPACE": movement.depth_to_space,
    "DEPTHWISE_CONV_2D": layers.convolution,
    "EXPAND_DIMS": movement.expand_dims,
    "FULLY_CONNECTED": layers.fully_connected,
    "GATHER": movement.gather,
    "MAX_POOL_2D": layers.pool,
    "MIRROR_PAD": movement.pad,
    "PACK": movement.pack,
    "PAD": movement.pad,
    "PADV2": movement.pad,
    "RESHAPE": movement.reshape,
    "RESIZE_BILINEAR": movement.resize,
    "RESIZE_NEAREST_NEIGHBOR": movement.resize,
    "SHAPE": movement.shape,
    "SLICE": slices.plain_slice,
    "SPACE_TO_DEPTH": movement.space_to_depth,
    "SPLIT": slices.equal_split,
    "SPLIT_V": slices.sized_split,
    "SQUARED_DIFFERENCE": elementwise.squared_difference,
    "SQUEEZE": movement.squeeze,
    "STRIDED_SLICE": slices.strided_slice,
    "TILE": movement.tile,
    "TRANSPOSE": movement.transpose,
    "TRANSPOSE_CONV": layers.transposed_convolution,
    "UNPACK": slices.unpack,
}
