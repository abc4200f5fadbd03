"""Products of bytes at their largest, which an x86 without VNNI saturates. Each comes to 127 times its depth."""

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.graph.cpu import CpuModel
from inlay.graph.unsigned_weights import make_weights_unsigned
from inlay.graph.values import constant, node_outputs
from inlay.rewrite.normalize import normalize
from tests.support.instances import Sketch
from tests.support.networks import build
from tests.support.quantized_forms import MS

DEPTH = 16
MATRIX = np.full((DEPTH, DEPTH), 127, np.int8)
KERNEL = MATRIX[..., None, None]
ONE = np.float32(1)
ZERO = np.int8(0)


def largest(s, dtype, shape=(2, DEPTH)):
    """An input of ones, rounded so that each is the type's largest number. Also its scale and zero point."""
    parameters = np.float32(1 / np.iinfo(dtype).max), dtype(0)
    return s.op("QuantizeLinear", s.input(shape, low=1, high=1), *parameters), *parameters


def linear(op_type, shape, weights, *bias, domain=""):
    def make(s, dtype):
        result = np.float32(127 * DEPTH / 100), dtype(0)
        integers = s.op(op_type, *largest(s, dtype, shape), weights, ONE, ZERO, *bias, *result, domain=domain)
        return s.op("DequantizeLinear", integers, *result)

    return make


def integer(op_type, shape, weights):
    def make(s, dtype):
        x, scale, _ = largest(s, dtype, shape)
        return s.op("Mul", s.op("Cast", s.op(op_type, x, weights(s)), to=ir.DataType.FLOAT), scale)

    return make


def to_float(s, dtype):
    x, scale, _ = largest(s, dtype)
    return s.op("MatMulIntegerToFloat", x, MATRIX, scale, np.ones(DEPTH, np.float32), domain=MS)


def dynamic(s, _dtype):
    return s.op("DynamicQuantizeMatMul", s.input([2, DEPTH], low=1, high=1), MATRIX, ONE, domain=MS)


def attention(s, _dtype):
    x, scale, zero_point = largest(s, np.uint8, (1, 2, DEPTH))
    inputs = x, np.tile(MATRIX, 3), np.zeros(3 * DEPTH, np.float32), scale, ONE, None, zero_point
    return s.op("QAttention", *inputs, num_heads=2, domain=MS)


IMAGE = 1, DEPTH, 2, 2
PRODUCTS = {
    "MatMulInteger": integer("MatMulInteger", (2, DEPTH), lambda _: MATRIX),
    "computed weights": integer("MatMulInteger", (2, DEPTH), lambda s: largest(s, np.int8, MATRIX.shape)[0]),
    "ConvInteger": integer("ConvInteger", IMAGE, lambda _: KERNEL),
    "QLinearConv": linear("QLinearConv", IMAGE, KERNEL),
    "QLinearConv of ONNX Runtime": linear("QLinearConv", IMAGE, KERNEL, domain=MS),
    "QLinearMatMul": linear("QLinearMatMul", (2, DEPTH), MATRIX),
    "QGemm": linear("QGemm", (2, DEPTH), MATRIX, None, domain=MS),
    "MatMulIntegerToFloat": to_float,
    "DynamicQuantizeMatMul": dynamic,
    "QAttention": attention,
}


def product(kind, dtype=np.uint8):
    """As in many files, no type is declared inside the graph."""
    s = Sketch(0)
    model = s.model(PRODUCTS[kind](s, dtype))
    for value in node_outputs(model.graph)[:-1]:
        value.type = value.shape = None
    return model, {name: samples[0] for name, samples in s.samples.items()}


def assert_exact(outputs):
    (output,) = outputs.values()
    np.testing.assert_allclose(output, 127 * DEPTH, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("kind", PRODUCTS)
def test_the_reference_is_exact(kind, dtype):
    model, sample = product(kind, dtype)
    assert_exact(CpuModel(model).run(sample))


@pytest.mark.parametrize("kind", [kind for kind in PRODUCTS if kind != "ConvInteger"])
def test_the_weights_are_moved_once_even_where_this_processor_is_exact(kind):
    model, _ = product(kind)
    assert make_weights_unsigned(model)
    assert not make_weights_unsigned(model)


def test_a_product_that_is_worked_out_at_build_time_is_exact():
    s = Sketch(0)
    folded = s.op("MatMulInteger", np.full((2, DEPTH), 255, np.uint8), MATRIX)
    model = normalize(s.model(s.op("Add", s.input([2, DEPTH], np.int32), folded)), {})
    assert np.unique(constant(model.graph[0].inputs[1])) == [255 * 127 * DEPTH]


@pytest.mark.compiler
@pytest.mark.parametrize("kind", ["MatMulInteger", "computed weights", "QLinearConv"])
def test_a_bundle_is_exact_and_is_judged_so(kind, tmp_path):
    model, sample = product(kind)
    ir.save(model, tmp_path / "model.onnx")
    fractions = np.linspace(0.5, 1, 16, dtype=np.float32)
    np.savez(tmp_path / "model.npz", **{name: np.multiply.outer(fractions, ones) for name, ones in sample.items()})
    built = build(tmp_path / "model.onnx", target="x-elite")
    assert built.verdict == "good"
    with inlay.Session(built.output, on="cpu") as session:
        (output,) = session.run(sample).values()
    np.testing.assert_allclose(output, 127 * DEPTH, rtol=1e-3)
