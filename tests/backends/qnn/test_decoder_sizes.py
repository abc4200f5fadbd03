"""What follows from a decoder's sizes and the chip's spec: the form of attention, the window, the parts, the cache."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay import resources
from inlay.backends.qnn.decoder_policy import decoder_policy
from inlay.backends.qnn.spec import reference_chip
from inlay.backends.qnn.timeline import trace
from inlay.load.models.llm import open_llm
from inlay.load.recipe import Recipe
from inlay.models.config_json import parse_config
from inlay.models.decoder import split_into_parts
from tests.support import tiny
from tests.support.language_models import build, random_tokens
from tests.support.logits import bundle_logits, worst_sqnr
from tests.support.vendors import needs_emulator

TOKENS = random_tokens(30)


def llama(hidden, inner, heads, kv_heads, layers, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, "vocab_size": vocabulary}
    more = {"num_key_value_heads": kv_heads, "num_hidden_layers": layers, "max_position_embeddings": 8192}
    return parse_config({"model_type": "llama", **sizes, **more}, "config.json")


def policy(precision):
    return decoder_policy(inlay.Target.load("x-elite"), Recipe(precision=precision), False)


@needs_emulator
@pytest.mark.slow
def test_stacked_heads_and_values_mixed_apart_compute_the_model(tmp_path):
    settings = tiny.config(num_attention_heads=8, num_key_value_heads=8, head_dim=64, max_position_embeddings=512)
    model = tiny.write_model(tmp_path / "model", settings)
    little_memory = inlay.Target.load("x-elite").model_copy(update={"vtcm_mb": 1})
    build(model, tmp_path / "bundle", target=little_memory, context_length=512)
    graph = ir.load(tmp_path / "bundle/portable/part0_decode.onnx").graph
    counts = [sum(node.op_type == op for node in graph) for op in ("Softmax", "MatMul")]
    assert counts == [2 * 2, 2 * (7 + 2 + 2 * 8) + 1]
    expected = np.array(list(open_llm(str(model)).reference().logits([TOKENS])))
    for place in ("cpu", "emulator"):
        assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS, place), expected) > 25


@pytest.mark.slow
def test_the_compiler_makes_one_kernel_of_each_graphs_mask_and_softmax(built):
    for graph in ("prefill", "decode"):
        _, kernels = trace(Path(built.output, f"portable/part0_{graph}.onnx"), reference_chip(), lambda _: None)
        assert {kernel.name for kernel in kernels if kernel.name.startswith("q::") and "oftmax" in kernel.name} == {
            "q::MaskedSoftmax_Crouton"
        }


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("chip", ["qcs6490", "snapdragon-8-elite"], ids=["v68", "v79"])
def test_the_masked_softmax_computes_the_model_on_other_architectures(chip, model, tmp_path):
    build(model, tmp_path / "bundle", target=chip)
    expected = np.array(list(open_llm(str(model)).reference().logits([TOKENS])))
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS, "emulator"), expected) > 25


@pytest.mark.parametrize(
    ("config", "precision", "context", "window"),
    [
        (llama(576, 1536, 9, 3, 30, 49152), "w8a16", 1024, 64),
        (llama(2048, 8192, 32, 32, 24, 49152), "w8a16", 1024, 256),
        (llama(2048, 8192, 32, 32, 24, 49152), "w4a16", 1024, 128),
        (llama(2048, 6144, 16, 8, 28, 151936), "w4a16", 4096, 128),
        (llama(2048, 8192, 32, 8, 16, 128256), "w4a16", 4096, 128),
    ],
)
def test_the_window_grows_with_what_a_step_reads(config, precision, context, window):
    assert policy(precision).prefill_length(config, context) == window


@pytest.mark.parametrize(("gigabytes", "parts"), [(64, 6), (16, 7), (8, 15)])
def test_a_3b_model_has_as_few_parts_as_memory_allows(gigabytes, parts, monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: gigabytes * 2**30)
    most = policy("w4a16").most_weights_in_a_part(3)
    assert len(split_into_parts(llama(3072, 8192, 24, 8, 28, 128256), most)) == parts
