"""A loud token takes no bits from the others, wherever it stands and however it becomes loud."""

import numpy as np
import onnx_ir as ir
import pytest

import inlay
from inlay.backends.qnn import decoder_gpu, decoder_policy
from inlay.pipeline.compile import compile_bundle
from inlay.pipeline.export import export
from inlay.quantize.decoder import leveling, npu
from tests.support import loud, tiny
from tests.support.drafts import DRAFT, answers, assert_a_tree_is_its_paths
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, build, load_model
from tests.support.logits import bundle_logits, mean_kl, transformers_logits
from tests.support.vendors import needs_emulator

TOKENS = loud.tokens_with_loud_ones(0, 9, 21, 40, CONTEXT - 1)  # In both graphs, and at the ends of the context.
# Each model, and the tensor in which its token becomes loud.
MODELS = {
    "gated": (loud.in_a_neuron, "layer1.gated"),
    "biased": (lambda folder: loud.in_a_neuron(folder, mlp_bias=True), "layer1.gated"),
    "plain": (loud.in_a_plain_neuron, "layer1.gelu"),
    "embedding": (loud.in_the_embedding, "stream0"),
    "before a norm": (loud.before_a_post_norm, "layer1.gated"),
    "attention": (loud.in_attention, "layer1.after_attention"),
}
WITHOUT_FP16 = "qcs6490"


def scaled_nodes(bundle):
    graph = ir.load(bundle / "portable/part0_decode.onnx").graph
    return [node.name.partition(".scaled")[0] for node in graph if node.op_type == "Mul" and ".scaled" in node.name]


@pytest.mark.compiler
@pytest.mark.slow_after(1)
@pytest.mark.parametrize("target", ["snapdragon-x-elite", pytest.param(WITHOUT_FP16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODELS)
def test_the_bundle_follows_transformers_on_loud_tokens_and_on_the_others(name, target, tmp_path):
    make, probe = MODELS[name]
    model = make(tmp_path / "model")
    result = build(model, tmp_path / "bundle", target=target)
    assert (result.verdict, result.placement.cpu_nodes) == ("good", 0)
    assert f"scaled down at {probe}," in result.repairs[0]
    expected = transformers_logits(model, TOKENS)
    ours = bundle_logits(result.output, TOKENS)
    is_loud = np.array(TOKENS) == loud.LOUD_TOKEN
    assert mean_kl(ours[~is_loud], expected[~is_loud]) < 0.01
    assert mean_kl(ours[is_loud], expected[is_loud]) < 0.01


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("target", ["snapdragon-x-elite", WITHOUT_FP16, "snapdragon-8-elite"])
@pytest.mark.parametrize("name", ["gated", "plain", "embedding"])
def test_the_emulator_computes_the_gains(name, target, tmp_path):
    model = MODELS[name][0](tmp_path / "model")
    bundle = build(model, tmp_path / "bundle", target=target).output
    assert mean_kl(bundle_logits(bundle, TOKENS, "emulator"), transformers_logits(model, TOKENS)) < 0.01


@pytest.mark.slow
@needs_emulator
def test_a_chip_with_coarse_products_needs_its_loud_neurons_evened(tmp_path, monkeypatch):
    model = loud.in_a_plain_neuron(tmp_path / "model")
    expected = transformers_logits(model, TOKENS)
    evened = build(model, tmp_path / "evened", target=WITHOUT_FP16)
    assert "coarse" in evened.repairs[-1]
    assert mean_kl(bundle_logits(evened.output, TOKENS, "emulator"), expected) < 0.01

    monkeypatch.setattr(npu, "equalize_products", lambda layer: [])
    plain = build(model, tmp_path / "plain", target=WITHOUT_FP16)
    assert mean_kl(bundle_logits(plain.output, TOKENS, "emulator"), expected) > 0.015


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "w4a16"])
def test_the_gpu_holds_a_neuron_beyond_fp16(precision, tmp_path, monkeypatch):
    model = loud.in_a_neuron(tmp_path / "model", loudness=190, mlp_bias=True)
    result = build(model, tmp_path / "bundle", backend="gpu", precision=precision)
    verified = inlay.verify(result.output, tokens=768)
    assert verified.verdict == "good"
    if precision == "fp16":
        assert mean_kl(bundle_logits(result.output, TOKENS), transformers_logits(model, TOKENS)) < 1e-4
    else:
        assert sum(layer.kl for layer in verified.layers) == pytest.approx(verified.kl, rel=0.35)

    monkeypatch.setattr(decoder_gpu, "_LOUDEST_NEURON", 1e30)
    with pytest.raises(inlay.InputError, match=r"layer1\.gated.*fp16 ends at"):
        build(model, tmp_path / "bundle", backend="gpu", precision=precision, context_length=CONTEXT - 1)


@pytest.mark.slow
def test_a_verdict_does_not_follow_a_bundle_to_a_chip_with_coarser_products(bundle):
    assert compile_bundle(bundle, "snapdragon-8-gen-3").verdict == "good"
    moved = compile_bundle(bundle, WITHOUT_FP16)
    assert (moved.verdict, moved.kl) == ("unchecked", None)
    assert "coarser" in moved.verdict_reason


@pytest.mark.slow
def test_a_loud_embedding_that_calibration_never_saw(tmp_path):
    unseen = 1  # No text has this control character.
    model = loud.in_the_embedding(tmp_path / "model", token=unseen)
    tokens = [unseen if token == loud.LOUD_TOKEN else token for token in TOKENS]
    bundle = build(model, tmp_path / "bundle").output
    assert mean_kl(bundle_logits(bundle, tokens), transformers_logits(model, tokens)) < 0.01


@pytest.mark.slow
def test_only_the_layers_from_the_loud_one_on_pay(built, bundle, tmp_path):
    assert (built.repairs, scaled_nodes(bundle)) == ((), [])
    build(loud.in_a_neuron(tmp_path / "model"), tmp_path / "loud")
    in_the_loud_layer = ["layer1.gated", "stream2"]
    after_it = ["layer2.after_attention", "stream3", "layer3.after_attention", "stream4"]
    assert sorted(scaled_nodes(tmp_path / "loud")) == sorted(in_the_loud_layer + after_it)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["w8a16", pytest.param("w4a16", marks=pytest.mark.slow)])
def test_gains_pass_from_part_to_part_with_drafts_and_in_genai(precision, tmp_path, monkeypatch):
    """The token is loud from the embedding on, and the neuron makes it louder, so there are two gains."""
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (90_000, 90_000))
    model = loud.in_a_neuron(tmp_path / "model", marker=400)
    result = build(model, tmp_path / "bundle", draft_length=DRAFT, precision=precision)
    assert "at stream0, layer1.gated," in result.repairs[0]
    assert result.parts >= loud.LAYERS
    if precision == "w8a16":
        assert mean_kl(bundle_logits(result.output, TOKENS), transformers_logits(model, TOKENS)) < 0.03
    assert_a_tree_is_its_paths(load_model(result.output), None)
    options = {"max_tokens": 16, "logit_bias": {loud.LOUD_TOKEN: 6}}
    drafted = answers(result.output, drafts=True, **options)
    assert drafted == answers(result.output, drafts=False, **options)
    assert any(loud.LOUD_TOKEN in tokens for _, tokens, _ in drafted)
    export(result.output, tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(result.output, "cpu")


def test_a_gain_brings_a_loud_token_to_the_ceiling_and_leaves_the_others():
    gain = leveling.Gain("x", True, ceiling=10.0, earlier="before")
    values = gain.values(np.float32([1, 10, 40, 400, 400]), np.float32([1, 1, 1, 0.5, 0.01]))
    np.testing.assert_allclose(values, [1, 1, 0.25, 0.025, 0.01])


@pytest.mark.slow
def test_a_model_without_loud_tokens_keeps_its_form(tmp_path):
    assert build(tiny.write_model(tmp_path / "model"), tmp_path / "bundle", target=WITHOUT_FP16).repairs == ()
