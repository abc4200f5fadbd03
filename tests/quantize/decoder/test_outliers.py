"""The recipe holds up on the values that make real models hard."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inlay.graph.encodings import Encoding
from inlay.models.rotation import Rotation
from inlay.quantize.rounding import round_weight
from tests.support import tiny
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.logits import bundle_logits, transformers_logits, worst_sqnr
from tests.support.vendors import needs_emulator

seeded = settings(derandomize=True, max_examples=40, deadline=None, database=None)
TOKENS = random_tokens(CONTEXT)


@seeded
@given(st.integers(1, 700))
def test_a_rotation_is_orthogonal_and_spreads_any_one_channel(size):
    matrix = Rotation(size)(np.eye(size, dtype=np.float32))
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-5)
    assert np.abs(matrix).max() <= 1.001 * (2 / size) ** 0.5


@seeded
@given(st.floats(-1e4, 1e4), st.floats(0, 1e4))
def test_an_encoding_holds_its_range_and_zero(low, width):
    encoding = Encoding.uint16(low, low + width)
    values = np.array([0, low, low + width / 3, low + width])
    restored = (encoding.quantize(values).astype(float) - int(encoding.zero_point)) * encoding.scale
    assert restored[0] == 0
    assert np.abs(restored - values).max() <= 0.51 * encoding.scale


def test_each_channel_is_rounded_to_its_own_size():
    matrix = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32) * np.float32([1e-3, 0, 1e3])
    rounded = round_weight(matrix, axis=1)
    integers, scale = rounded.integers, rounded.scale
    assert np.abs(integers).max(axis=0).tolist() == [127, 0, 127]
    assert (np.abs(integers * scale - matrix) <= 0.501 * scale).all()


def loud_key_and_value_channels(made):
    """The same function as before, but for one pair of key channels and one value channel that are far larger."""
    for layer in range(2):
        at = f"model.layers.{layer}.self_attn"
        made[f"{at}.k_proj.weight"].reshape(2, 16, -1)[:, [3, 11]] *= 40
        made[f"{at}.q_proj.weight"].reshape(6, 16, -1)[:, [3, 11]] /= 40
        made[f"{at}.v_proj.weight"].reshape(2, 16, -1)[0] *= 40
        made[f"{at}.o_proj.weight"].reshape(-1, 6, 16)[:, :3] /= 40


def scores_far_below_zero(made):
    """Biases put every real score of a head near -150, while an unwritten cache row scores about +150."""
    at = "model.layers.0.self_attn"
    made[f"{at}.k_proj.weight"].reshape(2, 16, -1)[:, [7, 15]] = 0
    made[f"{at}.q_proj.weight"].reshape(6, 16, -1)[:, [7, 15]] = 0
    made[f"{at}.k_proj.bias"].reshape(2, 16)[:, [7, 15]] = 17
    made[f"{at}.q_proj.bias"].reshape(6, 16)[:, [7, 15]] = -17


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
@pytest.mark.parametrize("change", [loud_key_and_value_channels, scores_far_below_zero])
def test_hard_values(change, on, tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.config("qwen2", rope_theta=1e8), change=change)
    build(model, tmp_path / "bundle")
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS, on), transformers_logits(model, TOKENS)) > 20


def test_prefill_and_decode_have_the_same_weights_and_parameters(bundle):
    def tensors(name):
        graph = ir.load(bundle / "portable" / name).graph
        return {key: value.const_value for key, value in graph.initializers.items() if not key.startswith("ints_")}

    prefill, decode = tensors("part0_prefill.onnx"), tensors("part0_decode.onnx")
    # The two mask their scores in other branches, and each branch has single numbers of its own.
    for name in set(decode) - set(prefill):
        assert "mask" in name
        assert decode.pop(name).size == 1
    for name, tensor in decode.items():
        np.testing.assert_array_equal(tensor.numpy(), prefill[name].numpy())
    weights = [name for name in decode if name.endswith(".weight")]
    assert len(weights) == 2 * 7 + 1
    for name in weights:
        assert decode[name].dtype == ir.DataType.INT8
        assert (decode[name].location, decode[name].offset) == ("weights.data", prefill[name].offset)


def test_the_graphs_are_static_with_an_8_bit_cache_and_float_logits(bundle):
    for name, tokens in (("prefill", 8), ("decode", 1)):
        graph = ir.load(bundle / "portable" / f"part0_{name}.onnx").graph
        edge = {value.name: (value.dtype.name, list(value.shape)) for value in (*graph.inputs, *graph.outputs)}
        assert edge["stream0"] == ("UINT16", [1, tokens, 96])
        assert edge["past_k1"] == edge["past_v1"] == ("UINT8", [1, 2, CONTEXT, 16])
        assert edge["new_k1"] == edge["new_v1"] == ("UINT8", [1, 2, tokens, 16])
        assert edge["logits"] == ("FLOAT", [1, 1, 264])


@needs_emulator
@pytest.mark.slow
def test_the_widest_streams_are_normalized_rightly(tmp_path):
    """The HTP's norm sees twice the width, here that of a 70B model."""
    settings = tiny.config(hidden_size=8192, head_dim=16, intermediate_size=32, num_hidden_layers=1)
    model = tiny.write_model(tmp_path / "model", settings)
    (tmp_path / "text.txt").write_text("".join(map(chr, range(33, 127))) * 3)
    build(model, tmp_path / "bundle", target="qcs6490", calibration=tmp_path / "text.txt")
    assert worst_sqnr(*(bundle_logits(tmp_path / "bundle", TOKENS[:26], on) for on in ("emulator", "cpu"))) > 25
