"""The translation of each TFLite operator into ONNX's operators.

A translation raises NotImplementedError for a form that ONNX lacks, and the operator is then passed through. It raises
ValueError for a form that only a damaged file can have.
"""

from collections.abc import Callable

from inlay.tflite.from_tflite import batches, elementwise, indices, layers, movement, reductions, slices
from inlay.tflite.reader import Reader, Translated

# Inlay writes none of these operators, so for a microcontroller they are passed through.
READ_ONLY: dict[str, Callable[[Reader], Translated]] = {
    **dict.fromkeys(indices.OP_TYPES, indices.elementwise),
    "BROADCAST_TO": indices.broadcast,
    "CUMSUM": indices.cumulative_sum,
    "FLOOR_DIV": indices.floor_division,
    "FLOOR_MOD": indices.floor_division,
    "GATHER_ND": indices.gather_nd,
    "NOT_EQUAL": indices.not_equal,
    "REVERSE_V2": indices.reverse,
    "SELECT": indices.select,
    "TOPK_V2": indices.top_k,
}
TRANSLATIONS: dict[str, Callable[[Reader], Translated]] = {
    **READ_ONLY,
    **dict.fromkeys(elementwise.UNARY_CODES, elementwise.unary),
    **dict.fromkeys(elementwise.BINARY_OP_TYPES, elementwise.binary),
    **dict.fromkeys(reductions.REDUCTION_OP_TYPES, reductions.reduction),
    **dict.fromkeys(reductions.NORMALIZATION_OP_TYPES, reductions.normalization),
    "ARG_MAX": reductions.arg_max_or_min,
    "ARG_MIN": reductions.arg_max_or_min,
    "AVERAGE_POOL_2D": layers.pool,
    "BATCH_MATMUL": layers.batch_matmul,
    "BATCH_TO_SPACE_ND": batches.batch_to_space,
    "CONCATENATION": movement.concatenation,
    "CONV_2D": layers.convolution,
    "CONV_3D": layers.convolution_3d,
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
    "SPACE_TO_BATCH_ND": batches.space_to_batch,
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
