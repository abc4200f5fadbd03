"""A model is taken back to an older opset only where that changes nothing that it computes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import inlay
from inlay.graph.opsets import NEWEST_KNOWN, NEWEST_QUANTIZED, lower_opset, newer_than
from tests.support.networks import build, saved

SCATTERED = "<float[3] x = {1, 2, 3}, int64[2, 1] at = {0, 0}, int64[2] flat = {0, 0}, float[2] new = {5, 9}>"
SHIFTED = "<uint8[2] x = {1, 200}, uint8[2] few = {1, 7}, uint8[2] many = {1, 9}>"
SIZE = "<int64 size = {8}>"


def model_of(constants, node, opset=29):
    text = f'<ir_version: 11, opset_import: ["": {opset}]> g () => (float[N] y) {constants} {{ {node} }}'
    model = ir.from_proto(onnx.parser.parse_model(text))
    model.graph.outputs[0].type = None
    return model


@pytest.mark.parametrize(
    ("constants", "node", "reason"),
    [
        (SCATTERED, 'y = ScatterND <reduction = "mean"> (x, at, new)', "reduction is mean"),
        (SCATTERED, 'y = ScatterElements <reduction = "mean"> (x, flat, new)', "reduction is mean"),
        (SIZE, "y = HammingWindow (size)", "other coefficients"),
        (SHIFTED, 'y = BitShift <direction = "LEFT"> (x, many)', "more bits"),
        (SCATTERED, "y = MeanVarianceNormalization <epsilon = 0.5> (x)", "epsilon is 0.5"),
        (SCATTERED, "y, state, more = LinearAttention (x, x, x)", 'it gives "more"'),
    ],
)
def test_what_an_older_opset_lacks_keeps_the_model_from_it(constants, node, reason):
    model = model_of(constants, node)
    assert reason in newer_than(model.graph[0], NEWEST_QUANTIZED, 29)
    lower_opset(model)
    assert model.opset_imports[""] > NEWEST_QUANTIZED


@pytest.mark.parametrize(
    ("constants", "node"),
    [
        (SCATTERED, 'y = ScatterND <reduction = "max"> (x, at, new)'),
        (SCATTERED, 'y = ScatterElements <reduction = "add"> (x, flat, new)'),
        (SCATTERED, 'y = Einsum <equation = "i,i->i"> (x, x)'),
        (SIZE, "y = HammingWindow <alpha = 0.54347826, beta = 0.45652174> (size)"),
        (SHIFTED, 'y = BitShift <direction = "LEFT"> (x, few)'),
    ],
)
def test_a_lowered_model_computes_the_same(constants, node):
    model = model_of(constants, node)
    expected = ReferenceEvaluator(ir.to_proto(model)).run(None, {})
    lower_opset(model)
    assert model.opset_imports[""] == NEWEST_QUANTIZED
    np.testing.assert_allclose(ReferenceEvaluator(ir.to_proto(model)).run(None, {}), expected, atol=1e-6)


def test_an_opset_whose_changes_are_unknown_is_not_lowered():
    future = onnx.defs.onnx_opset_version() + 1
    model = model_of(SCATTERED, "y = Relu (x)", future)
    lower_opset(model)
    assert model.opset_imports[""] == future


def test_the_changes_of_every_installed_opset_have_been_read():
    """When this fails, compare each changed operator's text with its last, and extend `_newer_meaning`."""
    assert onnx.defs.onnx_opset_version() <= NEWEST_KNOWN


def test_a_build_refuses_the_newer_value_by_name(tmp_path):
    def scatter(s):
        places = s.value(np.array([[0], [0]], np.int64))
        return s.op("ScatterND", s.input([4, 4]), places, s.input([2, 4]), reduction="mean")

    with pytest.raises(inlay.InputError, match="as reduction is mean"):
        build(saved(scatter, tmp_path, opset=29), precision="fp16")
