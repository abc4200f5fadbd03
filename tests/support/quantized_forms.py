"""Small models as ONNX Runtime's quantizers write them."""

import logging

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime import quantization

from tests.support.networks import all_samples, saved

MS = "com.microsoft"


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, model):
        self._samples = iter(all_samples(model))

    def get_next(self):
        return next(self._samples, None)


def _quantized(quantize, make, folder, **options):
    """The samples are written beside it."""
    source = saved(make, folder, "float", opset=17)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(source)), source)
    model = folder / "model.onnx"
    model.with_suffix(".npz").write_bytes(source.with_suffix(".npz").read_bytes())
    logging.disable(logging.WARNING)
    try:
        if quantize is quantization.quantize_static:
            options["calibration_data_reader"] = _Reader(source)
        quantize(source, model, **options)
    finally:
        logging.disable(logging.NOTSET)
    return model


def in_operator_form(make, folder, *, is_signed=False, per_channel=False):
    activations = quantization.QuantType.QInt8 if is_signed else quantization.QuantType.QUInt8
    options = {"activation_type": activations, "per_channel": per_channel}
    return _quantized(
        quantization.quantize_static, make, folder, quant_format=quantization.QuantFormat.QOperator, **options
    )


def dynamically_quantized(make, folder, *, is_signed=False, **options):
    weights = quantization.QuantType.QInt8 if is_signed else quantization.QuantType.QUInt8
    return _quantized(quantization.quantize_dynamic, make, folder, weight_type=weights, **options)


def branching_cnn(s):
    """It has every operator of a convolutional network for which there is a QOperator form, and some that only move."""
    x = s.op("Relu", s.op("Conv", s.input([1, 3, 12, 12]), s.weight(8, 3, 3, 3, spread=0.3), s.weight(8), pads=[1] * 4))
    gate = s.op("Sigmoid", s.op("Conv", x, s.weight(8, 8, 1, 1, spread=0.2)))
    y = s.op("Add", s.op("Mul", x, gate), s.op("LeakyRelu", s.op("Conv", x, s.weight(8, 1, 1, 1), group=8), alpha=0.1))
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    y = s.op("Concat", s.op("MaxPool", y, **window), s.op("AveragePool", y, **window), axis=1)
    y = s.op("Pad", s.op("Transpose", y, perm=[0, 1, 3, 2]), [0, 0, 1, 1] * 2)
    y = s.op("Reshape", s.op("GlobalAveragePool", y), [1, 16])
    y = s.op("MatMul", s.op("Gemm", y, s.weight(12, 16, spread=0.2), s.weight(12), transB=1), s.weight(12, 6))
    return [y, s.op("Softmax", y, axis=-1)]


def small_encoder(s):
    ids = s.input([1, 6], np.int64, high=50)
    x = s.op("Add", s.op("Gather", s.weight(50, 16), ids), s.op("Gather", s.weight(8, 16), np.arange(6)[None]))
    y = s.op("Relu", s.op("Add", s.op("MatMul", x, s.weight(16, 32, spread=0.3)), s.weight(32)))
    scores = s.op("MatMul", y, s.op("Transpose", y, perm=[0, 2, 1]))
    return [s.op("MatMul", y, s.weight(32, 16, spread=0.2)), scores]


def small_lstm(s):
    weights = s.weight(2, 16, 6), s.weight(2, 16, 4), s.weight(2, 32)
    return s.op("LSTM", s.input([3, 1, 6]), *weights, hidden_size=4, direction="bidirectional")


def rounded_at_inputs_only(s):
    """As quantization-aware training in PyTorch exports: signed steps before each layer, and none after it."""

    def rounded(x, scale, axis=None):
        zero = np.zeros(np.shape(scale), np.int8)
        return s.op("DequantizeLinear", s.op("QuantizeLinear", x, scale, zero, axis=axis), scale, zero, axis=axis)

    def layer(x, outputs, scale):
        weight = s.weight(outputs, x.shape[1], 3, 3, spread=0.2)
        weight = rounded(weight, np.abs(weight).max(axis=(1, 2, 3)) / 127, axis=0)
        return s.op("Conv", rounded(x, np.float32(scale)), weight, s.weight(outputs), pads=[1] * 4)

    return layer(s.op("Relu", layer(s.input([1, 3, 10, 10]), 16, 0.03)), 8, 0.04)


def packed_product(s, x, outputs, *, bits=4, block_size=16, has_zero_points=False, **attributes):
    inputs = x.shape[-1]
    blocks = -(-inputs // block_size)
    packed = s.rng.integers(0, 256, (outputs, blocks, block_size * bits // 8), np.uint8)
    scales = s.weight(outputs * blocks, spread=0.5 / 2**bits)
    zero_points = None
    if has_zero_points:
        zero_points = s.rng.integers(0, 256, outputs * -(-blocks * bits // 8), np.uint8)
    sizes = {"K": inputs, "N": outputs, "bits": bits, "block_size": block_size}
    return s.op(
        "MatMulNBits", x, packed, scales, zero_points, None, s.weight(outputs), domain=MS, **sizes, **attributes
    )


def operators(model: ir.Model):
    return {node.op_type for node in model.graph}
