"""Models that another tool has quantized, with ONNX Runtime's own run of each as the judge."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import inlay
from inlay.graph.closeness import sqnr_db
from inlay.graph.values import GIVEN_WEIGHT
from inlay.rewrite.given_encodings import lift_encodings
from inlay.rewrite.normalize import normalize
from tests.support import quantized_forms as forms
from tests.support.differential import sqnr
from tests.support.instances import Sketch, run
from tests.support.networks import BEST_PLACE, all_samples, build, saved, small_cnn
from tests.support.quantized_forms import MS, operators
from tests.support.vendors import needs_emulator, needs_micro

IN_INTEGERS = ("QLinear", "QGemm", "QAttention", "QEmbed", "Integer", "Quantize", "NBits", "Bnb4")


def in_float(model):
    """The normalized model, and the names of the operators that still compute in integers once its pairs are lifted."""
    normalized = normalize(model, {})
    lifted = normalized.clone()
    lift_encodings(lifted.graph)
    return normalized, {name for name in operators(lifted) if any(word in name for word in IN_INTEGERS)}


def assert_same_in_float(model, samples, least_db):
    normalized, left = in_float(model)
    assert left == set()
    assert sqnr(run(normalized, samples), run(model, samples)) > least_db
    return normalized


def assert_file_is_same_in_float(path, least_db):
    return assert_same_in_float(ir.load(path), dict(np.load(path.with_suffix(".npz"))), least_db)


def given_integers(model):
    found = (value.meta.get(GIVEN_WEIGHT) for value in model.graph.initializers.values())
    return [weight.integers for weight in found if weight is not None]


@pytest.mark.parametrize(("is_signed", "per_channel"), [(False, False), (False, True), (True, True)])
def test_the_operator_form(is_signed, per_channel, tmp_path):
    model = forms.in_operator_form(forms.branching_cnn, tmp_path, is_signed=is_signed, per_channel=per_channel)
    assert {"QLinearConv", "QLinearAdd", "QLinearConcat", "QGemm", "QLinearSoftmax"} <= operators(ir.load(model))
    # A value that lies on a boundary may round to the next step.
    assert_file_is_same_in_float(model, 35)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("make", "operator"),
    [(small_cnn, "ConvInteger"), (forms.small_encoder, "MatMulInteger"), (forms.small_lstm, "DynamicQuantizeLSTM")],
)
def test_dynamic_quantization(make, operator, per_channel, tmp_path):
    options = {"per_channel": per_channel, "extra_options": {"MatMulConstBOnly": per_channel}}
    model = forms.dynamically_quantized(make, tmp_path, is_signed=per_channel and make is not small_cnn, **options)
    assert operator in operators(ir.load(model))
    assert_file_is_same_in_float(model, 30)


def test_dynamic_quantization_that_onnx_runtime_has_fused(tmp_path):
    def shared_input(s):
        x = s.input([1, 6, 16])
        y = s.op("Add", s.op("MatMul", x, s.weight(16, 16)), s.op("MatMul", x, s.weight(16, 16)))
        return s.op("Add", s.op("MatMul", y, s.weight(16, 8)), s.weight(8))

    model = forms.dynamically_quantized(shared_input, tmp_path)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(model, options)
    fused = ir.load(tmp_path / "fused.onnx")
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= operators(fused)
    assert_same_in_float(fused, dict(np.load(model.with_suffix(".npz"))), 30)


def test_a_bias_that_is_added_in_integers():
    s = Sketch(0)
    integers, scale, zero_point = s.op("DynamicQuantizeLinear", s.input([1, 3, 6, 6]), outputs=3)
    product = s.op("ConvInteger", integers, s.rng.integers(0, 256, (4, 3, 3, 3), np.uint8), zero_point, np.uint8(120))
    step = s.op("Mul", scale, 0.004)
    bias = s.op("Cast", s.op("Floor", s.op("Div", s.weight(4, spread=3), step)), to=ir.DataType.INT32)
    total = s.op("Add", product, s.op("Reshape", bias, [1, -1, 1, 1]))
    assert_same_in_float(s.model(s.op("Mul", s.op("Cast", total, to=ir.DataType.FLOAT), step)), s.samples, 35)


def test_the_fused_layers_of_a_quantized_bert():
    s = Sketch(0)

    def table(*shape):
        return s.rng.integers(0, 256, shape, np.uint8)

    ids = s.input([1, 6], np.int32, high=20)
    weights = table(20, 16), table(8, 16), None, table(16), table(16)
    scales = 0.01, 0.02, None, 0.01, 0.005
    zero_points = np.uint8(128), np.uint8(100), None, np.uint8(0), np.uint8(128)
    x, _ = s.op("QEmbedLayerNormalization", ids, None, *weights, None, *scales, *zero_points, outputs=2, domain=MS)
    integers, scale, zero_point = s.op("DynamicQuantizeLinear", x, outputs=3)
    inputs = integers, table(16, 48), s.weight(48), scale, 0.001, None, zero_point, np.uint8(128)
    assert_same_in_float(s.model(s.op("QAttention", *inputs, num_heads=2, domain=MS)), s.samples, 30)


@pytest.mark.parametrize(
    "options", [{}, {"has_zero_points": True}, {"bits": 8}, {"bits": 2}, {"block_size": 32, "accuracy_level": 1}]
)
def test_weights_in_blocks(options):
    s = Sketch(0)
    assert_same_in_float(s.model(forms.packed_product(s, s.input([2, 5, 40]), 6, **options)), s.samples, 90)


def test_weights_with_one_block_to_a_channel_keep_their_integers():
    s = Sketch(0)
    model = s.model(forms.packed_product(s, s.input([5, 32]), 6, block_size=32))
    (integers,) = given_integers(assert_same_in_float(model, s.samples, 90))
    assert np.abs(integers).max() == 8


def test_other_packed_weights():
    s = Sketch(0)
    table = s.rng.integers(0, 256, (10, 16), np.uint8)
    rows = s.op("GatherBlockQuantized", table, s.input([4], np.int64), s.weight(10, 2), domain=MS, block_size=16)
    packed = s.rng.integers(0, 256, 32 * 4 // 2, np.uint8)
    sizes = {"K": 32, "N": 4, "block_size": 16, "quant_type": 1}
    product = s.op("MatMulBnb4", rows, packed, np.abs(s.weight(8)), domain=MS, **sizes)
    assert_same_in_float(s.model(product), s.samples, 90)


def test_a_pad_of_integers_fills_with_the_integer_0():
    s = Sketch(0)
    parameters = np.float32(0.05), np.uint8(100)
    padded = s.op("Pad", s.op("QuantizeLinear", s.input([2, 5]), *parameters), [0, 1, 0, 2])
    assert_same_in_float(s.model(s.op("DequantizeLinear", padded, *parameters)), s.samples, 120)


def test_an_integer_product_of_no_known_form_is_left_alone():
    s = Sketch(0)
    integers, _, zero_point = s.op("DynamicQuantizeLinear", s.input([2, 8]), outputs=3)
    product = s.op("MatMulInteger", integers, s.rng.integers(0, 256, (8, 4), np.uint8), zero_point)
    model = s.model(s.op("Mul", s.op("Cast", product, to=ir.DataType.FLOAT), 0.01))
    assert in_float(model)[1] == {"DynamicQuantizeLinear", "MatMulInteger"}


MODELS = {
    "operator form": lambda folder: forms.in_operator_form(forms.branching_cnn, folder, per_channel=True),
    "dynamic": lambda folder: forms.dynamically_quantized(small_cnn, folder),
    "signed": lambda folder: saved(forms.rounded_at_inputs_only, folder),
    "blocks": lambda folder: saved(lambda s: forms.packed_product(s, s.input([4, 64]), 32), folder),
}


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["qcs6490", "x-elite", pytest.param("ethos-u55-128", marks=needs_micro)])
@pytest.mark.parametrize("form", MODELS)
def test_each_form_runs_wholly_on_the_npu(form, target, tmp_path):
    model = MODELS[form](tmp_path)
    built = build(model, target=target, precision="auto")
    assert (built.verdict, built.placement.fallbacks) == ("good", ())
    assert not any("compiler refused" in warning for warning in built.warnings)
    original = ort.InferenceSession(model)
    with inlay.Session(built.output, on="cpu" if target.startswith("ethos") else BEST_PLACE) as session:
        runs = [(next(iter(session.run(x).values())), original.run(None, x)[0]) for x in all_samples(model)]
    assert sqnr_db(*np.stack(runs, axis=1)) > 25


@needs_emulator
@pytest.mark.slow
def test_a_dynamic_file_keeps_its_integers_and_the_build_says_what_it_is_held_to(tmp_path):
    model = forms.dynamically_quantized(forms.small_encoder, tmp_path, is_signed=True, per_channel=True)
    built = build(model, target="qcs6490")
    assert built.verdict == "good"
    assert [warning for warning in built.warnings if "rounds its activations" in warning] == list(built.warnings)

    def matrices(path):
        arrays = [onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer]
        return {array.tobytes() for array in arrays if array.dtype == np.int8 and array.shape in ((16, 32), (32, 16))}

    (portable,) = (tmp_path / "bundle/portable").glob("*.onnx")
    assert len(matrices(model)) == 2
    assert matrices(portable) == matrices(model)
