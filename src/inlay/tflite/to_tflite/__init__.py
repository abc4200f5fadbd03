"""The translation of each ONNX operator into TFLite's integer operators.

`backends.micro.rules` says which forms can come here.
"""

from collections.abc import Callable

import onnx_ir as ir

from inlay.graph.operators import RESHAPES
from inlay.tflite.to_tflite import elementwise, layers, movement, reductions
from inlay.tflite.vocabulary import BINARY, REDUCTIONS, UNARY
from inlay.tflite.writer import Writer

TRANSLATIONS: dict[str, Callable[[ir.Node, Writer], None]] = {
    **dict.fromkeys(UNARY, elementwise.unary),
    **dict.fromkeys(BINARY, elementwise.binary),
    **dict.fromkeys(REDUCTIONS, reductions.reduction),
    **dict.fromkeys(RESHAPES, movement.reshape),
    "ArgMax": reductions.reduction,
    "AveragePool": layers.pool,
    "Cast": movement.conversion,
    "Clip": elementwise.clamp,
    "Concat": movement.concat,
    "Conv": layers.convolution,
    "ConvTranspose": layers.transposed_convolution,
    "DepthToSpace": movement.depth_to_space,
    "DequantizeLinear": movement.conversion,
    "Gather": movement.gather,
    "Gelu": elementwise.unary,
    "Gemm": layers.matrix_product,
    "GlobalAveragePool": reductions.reduction,
    "GlobalMaxPool": reductions.reduction,
    "LeakyRelu": elementwise.unary,
    "MatMul": layers.matrix_product,
    "MaxPool": layers.pool,
    "Neg": elementwise.unary,
    "Pad": movement.pad,
    "Pow": elementwise.unary,
    "QuantizeLinear": movement.conversion,
    "Relu": elementwise.clamp,
    "Resize": movement.resize,
    "Slice": movement.slice_,
    "Softmax": elementwise.unary,
    "SpaceToDepth": movement.space_to_depth,
    "Split": movement.split,
    "Tile": movement.tile,
    "Transpose": movement.transpose,
}
