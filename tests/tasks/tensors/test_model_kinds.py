"""Kinds of model that the stock tools get wrong, each built whole and held to float on the emulator."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support.networks import build, saved, with_dynamic_axes, worst_sqnr

FLOAT, LOWEST = ir.DataType.FLOAT, float(np.finfo(np.float32).min)
MASKS = {
    "product": lambda s, scores, mask: s.op(
        "Add", scores, s.op("Mul", s.op("Sub", 1.0, s.op("Cast", mask, to=FLOAT)), LOWEST)
    ),
    "older": lambda s, scores, mask: s.op(
        "Sub", scores, s.op("Mul", s.op("Sub", 1.0, s.op("Cast", mask, to=FLOAT)), 1e4)
    ),
    "filled": lambda s, scores, mask: s.op("Where", s.op("Equal", mask, 0), -np.inf, scores),
    "causal": lambda s, scores, _: s.op("Add", scores, np.triu(np.full((12, 12), -np.inf, np.float32), 1)),
}


def masked_attention(s, masked):
    x, mask = s.input([1, 12, 16]), s.input([1, 1, 12], np.int64, 1, 2)
    scores = s.op("MatMul", s.op("MatMul", x, s.weight(16, 16, spread=0.06)), s.op("Transpose", x, perm=[0, 2, 1]))
    return s.op("MatMul", s.op("Softmax", masked(s, scores, mask)), x)


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("style", MASKS)
def test_a_mask_holds_though_calibration_masked_nothing(style, tmp_path):
    model = saved(lambda s: masked_attention(s, MASKS[style]), tmp_path)
    samples = dict(np.load(model.with_suffix(".npz")))
    samples["x1"][..., 5:] = 0
    np.savez(tmp_path / "padded.npz", **samples)
    built = build(model)
    assert (built.placement.cpu_nodes, built.rewrites["masks"]) == (0, 1)
    assert worst_sqnr(built, tmp_path / "padded.npz") > 30


def many_axes_at_the_edges(s):
    return s.op("Transpose", s.op("Relu", s.input([2, 3, 2, 3, 2, 3, 2])), perm=[6, 0, 4, 2, 1, 5, 3])


def positions_through_float(s):
    counts = s.op("CumSum", s.op("Cast", s.input([1, 40], np.int64, 0, 2), to=FLOAT), 1)
    return s.op(
        "Gather", s.weight(41, 8), s.op("Cast", s.op("Mul", counts, counts.producer().inputs[0]), to=ir.DataType.INT64)
    )


def fused_encoder(s):
    x, ms = s.input([1, 6, 16]), {"domain": "com.microsoft"}
    attended = s.op(
        "Attention", x, s.weight(16, 48, spread=0.2), s.weight(48), np.array([4], np.int32), num_heads=2, **ms
    )
    normed = s.op("SkipLayerNormalization", attended, x, s.weight(16, mean=1), s.weight(16), **ms)
    return s.op("BiasGelu", s.op("MatMul", normed, s.weight(16, 16)), s.weight(16), **ms)


def recurrent(s):
    weights = s.weight(2, 32, 5, spread=0.3), s.weight(2, 32, 8, spread=0.3)
    return s.op("LSTM", s.input([3, 1, 5]), *weights, hidden_size=8, direction="bidirectional", outputs=3)


def bytes_in(s):
    pixels = s.op("Cast", s.op("Transpose", s.input([1, 9, 9, 3], np.uint8, 0, 256), perm=[0, 3, 1, 2]), to=FLOAT)
    return s.op("Conv", s.op("Div", pixels, 255.0), s.weight(4, 3, 3, 3))


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("make", "target"),
    [
        (many_axes_at_the_edges, "x-elite"),
        (positions_through_float, "x-elite"),
        (fused_encoder, "x-elite"),
        (recurrent, "8cx-gen-3"),
        (bytes_in, "8cx-gen-3"),
    ],
)
def test_it_is_one_partition_and_right(make, target, tmp_path):
    built = build(saved(make, tmp_path), target=target)
    assert (built.placement.partitions, built.placement.fallbacks, built.warnings) == (1, (), ())
    assert worst_sqnr(built) > 30


def from_text(text, folder, **shapes):
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    random = np.random.default_rng(0)
    np.savez(folder / "model.npz", **{name: random.normal(size=(8, *shape)) for name, shape in shapes.items()})
    return folder / "model.onnx"


OLD_OPSET = """<ir_version: 3, opset_import: ["" : 7]> old (float[1,2,5,7] x) => (float[1,2,10,14] y) {
    big = Upsample <mode = "nearest", scales = [1.0, 1.0, 2.0, 2.0]> (x)
    clipped = Clip <min = -1.0, max = 1.5> (big)
    y = Softmax <axis = 2> (clipped)
}"""
SHAPE_ARITHMETIC = """<ir_version: 10, opset_import: ["" : 13, "mine" : 1]> computed (float[n,6] x) => (float[n,?] y) {
    sizes = Shape(x)
    zero = Constant <value = int64 {0}> ()
    rows = Gather(sizes, zero)
    is_empty = Equal(rows, zero)
    y = If (is_empty) <
        then_branch = nothing () => (float[n,?] a) { a = Identity(x) },
        else_branch = work () => (float[n,?] b) { b = mine.Halve(x) }
    >
}
<domain: "mine", opset_import: ["" : 13]> Halve (v) => (w) {
    half = Constant <value = double {0.5}> ()
    wide = Cast <to = 11> (v)
    product = Mul(wide, half)
    w = Cast <to = 1> (product)
}"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "shape"), [(OLD_OPSET, (1, 2, 5, 7)), (SHAPE_ARITHMETIC, (3, 6))], ids=["old", "computed"]
)
def test_what_exporters_leave_is_settled_first(text, shape, tmp_path):
    built = build(from_text(text, tmp_path, x=shape), shape={"x": shape})
    assert (built.placement.partitions, built.placement.fallbacks) == (1, ())
    assert worst_sqnr(built) > 40


@pytest.mark.slow
def test_a_named_dimension_settles_every_input(tmp_path):
    model = with_dynamic_axes(saved(lambda s: s.op("Relu", s.input([2, 9])), tmp_path), "batch", 9)
    assert build(model, shape="batch=2").graphs[0].inputs == {"x0": (2, 9)}
