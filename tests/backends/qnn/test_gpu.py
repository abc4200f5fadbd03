"""GPU bundles. No Adreno is here, so these hold their form to the provider's rules and run them on the CPU."""

import json
import re

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import ShapeInferencePass

import inlay
from inlay.backends.qnn import provider
from inlay.backends.qnn.gpu_form import round_in_blocks, why_not_for_gpu
from inlay.graph.blocks import unpack
from inlay.quantize.gptq import Gptq
from tests.support import tiny
from tests.support.commands import cli
from tests.support.families import COMPILED
from tests.support.folders import snapshot
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.logits import bundle_logits, transformers_logits, transformers_mixed_logits, worst_sqnr

TOKENS = random_tokens(CONTEXT)
# Each has a builder in the QNN provider that does not exclude the GPU, and a kernel in the GPU's op package.
GPU_OPERATORS = {
    "Abs",
    "Add",
    "Concat",
    "Exp",
    "Gather",
    "Gelu",
    "MatMul",
    "MatMulNBits",
    "Min",
    "Mul",
    "Neg",
    "ReduceSum",
    "Relu",
    "Reshape",
    "RMSNormalization",
    "Sigmoid",
    "Slice",
    "Softmax",
    "Split",
    "Sub",
    "Tanh",
    "Transpose",
}


def graphs(bundle):
    infer = ShapeInferencePass()
    return [infer(ir.load(path)).model.graph for path in sorted((bundle / "portable").glob("part*.onnx"))]


def assert_the_gpu_takes(graph):
    for value in (*graph.inputs, *graph.outputs):
        assert value.dtype == (ir.DataType.INT32 if value.name == "last" else ir.DataType.FLOAT16)
        assert value.shape.is_static()
    for node in graph:
        assert node.op_type in GPU_OPERATORS
        constants = [value.const_value for value in node.inputs if value.const_value is not None]
        if node.op_type == "MatMulNBits":
            given = {name: attribute.value for name, attribute in node.attributes.items()}
            assert (given["bits"], given["block_size"], given["K"] % 32) == (4, 32, 0)
            assert [tensor.dtype.name for tensor in constants] == ["UINT8", "FLOAT16"]  # no zero points, g_idx or bias
            assert constants[0].size * 2 == given["K"] * given["N"]
        elif node.op_type not in ("ReduceSum", "Reshape", "Slice", "Split"):
            assert all(tensor.dtype == ir.DataType.FLOAT16 for tensor in constants)
        shapes = [value.shape for value in node.inputs if value.shape is not None]
        assert all(len(shape) <= 4 for shape in shapes)
        if node.op_type == "MatMul" and not constants and len(shapes) == 2:
            assert shapes[0][:2] == shapes[1][:2]  # the provider's GPU tests of a broadcast batch are disabled


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", COMPILED)
def test_fp16_follows_transformers_closely_with_operators_that_the_gpu_takes(name, tmp_path):
    model = tiny.write_model(tmp_path / "model", COMPILED[name])
    build(model, tmp_path / "bundle", backend="gpu")
    # The delta rule's state is rounded to fp16 at every step.
    least_db = 40 if name == "qwen3_5_text" else 45
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), transformers_mixed_logits(model, TOKENS)) > least_db
    for graph in graphs(tmp_path / "bundle"):
        assert_the_gpu_takes(graph)


@pytest.mark.slow
def test_four_bits_compute_what_the_stored_codes_say(tmp_path):
    build(tiny.write_model(tmp_path / "model"), tmp_path / "bundle", backend="gpu", precision="w4a16")
    held = graphs(tmp_path / "bundle")[0].initializers

    def rounded(made):
        for name, weight in made.items():
            if weight.ndim == 2 and "embed" not in name:
                ours = re.sub(r"model.layers.(\d).\w+.(\w+)_proj", r"layer\1.\2", name).removeprefix("lm_")
                codes, scales = (held[key].const_value.numpy() for key in (ours, f"{ours}/scale"))
                made[name] = ((unpack(codes, 4) - 8.0) * scales[..., None]).reshape(weight.shape)
                assert 15 < worst_sqnr(made[name].ravel(), weight.ravel()) < 25

    expected = transformers_logits(tiny.write_model(tmp_path / "rounded", change=rounded), TOKENS)
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), expected) > 30  # the embedding has 8 bits
    for graph in graphs(tmp_path / "bundle"):
        assert_the_gpu_takes(graph)
        assert sum(node.op_type == "MatMulNBits" for node in graph) == 2 * 7 + 1


def test_rounding_in_blocks():
    matrix = np.random.default_rng(0).normal(size=(300, 256)).astype(np.float32)
    matrix[0] = 0
    blocks = round_in_blocks(matrix, Gptq.of_tokens([np.eye(256, dtype=np.float32)]))
    assert why_not_for_gpu(blocks) is None
    assert not blocks.dequantize()[0].any()
    assert worst_sqnr(blocks.dequantize()[1:], matrix[1:]) > 19


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("precision", "bytes_a_weight"), [("fp16", 2), ("w4a16", 0.5 + 2 / 32)])
def test_prefill_and_decode_refer_to_one_copy_in_one_file(model, precision, bytes_a_weight, tmp_path):
    build(model, tmp_path / "bundle", backend="gpu", precision=precision)
    places = []
    for graph in graphs(tmp_path / "bundle"):
        tensors = [value.const_value for value in graph.initializers.values() if not value.name.startswith("ints_")]
        places.append({(tensor.name, tensor.location, tensor.offset) for tensor in tensors})
    assert places[0] == places[1]
    assert {location for _, location, _ in places[0]} == {"weights.data"}
    weights = sum(w.size for name, w in tiny.tensors(tiny.config()).items() if w.ndim == 2 and "embed" not in name)
    assert (tmp_path / "bundle/portable/weights.data").stat().st_size <= 1.05 * bytes_a_weight * weights


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("snapdragon-x-elite", {"backend_type": "gpu", "enable_dx12_shared_memory_allocator": "1"}),
        ("snapdragon-8-elite", {"backend_type": "gpu"}),
    ],
)
def test_provider_options_follow_the_chip(model, target, options, tmp_path):
    build(model, tmp_path / "bundle", backend="gpu", target=target)
    decoder = json.loads((tmp_path / "bundle/genai_config.json").read_text())["model"]["decoder"]
    for section in (decoder, decoder["pipeline"][0]["part0_prefill"], decoder["pipeline"][0]["part0_decode"]):
        assert section["session_options"]["provider_options"] == [{"qnn": options}]


@pytest.mark.slow
def test_a_prefill_length_of_one_gives_a_single_model(model, tmp_path):
    build(model, tmp_path / "bundle", backend="gpu", prefill_length=1)
    assert [path.name for path in (tmp_path / "bundle/portable").glob("*.onnx")] == ["part0_decode.onnx"]
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), transformers_logits(model, TOKENS)) > 45


@pytest.mark.slow
def test_what_the_gpu_cannot_hold_is_refused(tmp_path):
    def loud(made):
        made["model.layers.1.mlp.up_proj.weight"] *= 40_000

    with pytest.raises(inlay.InputError, match=r"layer1\..* reaches .* fp16 ends"):
        build(tiny.write_model(tmp_path / "loud", change=loud), tmp_path / "bundle", backend="gpu")
    odd = tiny.write_model(tmp_path / "odd", tiny.config(intermediate_size=100))
    with pytest.raises(inlay.InputError, match=r"down.* has 100 inputs"):
        build(odd, tmp_path / "bundle", backend="gpu", precision="w4a16")
    with pytest.raises(inlay.InputError, match="w8a16 or w4a16 with --backend npu; fp16 or w4a16 with --backend gpu"):
        build(odd, tmp_path / "bundle", backend="gpu", precision="w8a16")


@pytest.mark.skipif(provider.has_hardware("gpu"), reason="this machine has an Adreno")
@pytest.mark.slow
def test_with_no_adreno(model, tmp_path):
    bundle = tmp_path / "bundle"
    built = cli("build", model, "--target", "SM8750", "--backend", "gpu", "-o", bundle, "--context-length", 64)
    assert "inlay compile" in built.stdout
    before = snapshot(bundle)
    for arguments, message in (
        (("compile",), "needs an Adreno GPU"),
        (("run", "--prompt", "a", "--on", "emulator"), "no emulator"),
        (("verify", "--on", "device"), "no Qualcomm GPU"),
        (("bench",), "no estimate for a GPU"),
    ):
        done = cli(*arguments, bundle)
        assert (done.returncode, done.stdout) == (3, "")
        assert message in done.stderr
    assert snapshot(bundle) == before
    assert "not compiled" in cli("export", bundle, "-o", tmp_path / "app", "--for", "device").stderr
    assert (tmp_path / "app/portable/weights.data").exists()
