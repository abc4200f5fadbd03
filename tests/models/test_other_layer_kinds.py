"""The families whose layers are not Llama's: at 4 bits, with drafts, in stock onnxruntime-genai, and with outliers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from inlay.backends.qnn import decoder_policy
from inlay.backends.qnn.decoder_weights import GpuWeights
from inlay.errors import InputError
from inlay.load.models.llm import open_llm
from inlay.models.config_json import parse_config
from inlay.pipeline.export import export
from tests.support import tiny
from tests.support.drafts import DRAFT, assert_a_tree_is_its_paths
from tests.support.families import NEWER
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, build, load_model
from tests.support.logits import TOKENS, bundle_logits, float_logits, mean_kl, transformers_logits, worst_sqnr
from tests.support.vendors import needs_emulator


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["npu", "gpu"])
@pytest.mark.parametrize("name", NEWER)
def test_at_4_bits_in_parts_with_drafts_and_in_genai(name, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder_policy, "WEIGHTS_IN_A_PART", (90_000, 90_000))
    # A vocabulary large enough for the head to get a basis, and to be cut into ranges. Tied, a random model
    # would only repeat its last token.
    model = tiny.write_model(tmp_path / "model", NEWER[name] | {"vocab_size": 2100, "tie_word_embeddings": False})
    options = {"precision": "w4a16", "backend": backend, "draft_length": DRAFT, "context_length": [32, CONTEXT]}
    bundle = build(model, tmp_path / "bundle", **options).output
    expected = transformers_logits(model, TOKENS)
    unrelated = mean_kl(np.roll(expected, 1, axis=0), expected)
    assert mean_kl(bundle_logits(bundle, TOKENS), expected) < 0.1 * unrelated  # A random Llama gets about as much.
    assert_a_tree_is_its_paths(load_model(bundle), 40 if backend == "gpu" else None)
    export(bundle, tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(bundle, "cpu")


def with_outliers(folder, loudness):
    """As reported of Gemma: the norms after its blocks have a few huge scales, and those before them undo that."""

    def plant(made):
        quiet = 60_000 / loudness
        for name, scale in made.items():
            if "post_" in name:
                scale[:] = (scale + 1) * quiet - 1
                scale[[3, 40]] = 60_000
            elif "norm" in name and "self_attn" not in name:
                scale[:] = (scale + 1) * loudness / 7 / (quiet / 10 if name == "model.norm.weight" else 1) - 1
                scale[[3, 40]] = (scale[[3, 40]] + 1) / loudness - 1
            elif "embed" in name:
                scale *= quiet / 10

    return tiny.write_model(folder, NEWER["gemma3"], change=plant)


@pytest.mark.parametrize(
    ("backend", "on", "loudness", "least_db"),
    [("gpu", "cpu", 200, 35), ("npu", "cpu", 30, 15), pytest.param("npu", "emulator", 30, 15, marks=needs_emulator)],
)
@pytest.mark.slow
def test_a_stream_far_beyond_fp16(backend, on, loudness, least_db, tmp_path):
    """At a loudness of 30, two channels have 95% of the stream's energy."""
    model = with_outliers(tmp_path / "model", loudness)
    bundle = build(model, tmp_path / "bundle", backend=backend).output
    assert worst_sqnr(bundle_logits(bundle, TOKENS, on), transformers_logits(model, TOKENS)) > least_db


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "on", "most_kl"),
    [
        ("snapdragon-x-elite", "cpu", 0.02),
        ("qcs6490", "cpu", 0.02),
        pytest.param("snapdragon-x-elite", "emulator", 0.02, marks=needs_emulator),
        pytest.param("snapdragon-8s-gen-3", "emulator", 0.02, marks=needs_emulator),  # It has no fp16.
        pytest.param("qcs6490", "emulator", 0.06, marks=needs_emulator),  # Its products are coarse.
    ],
)
def test_the_npu_holds_two_channels_with_nearly_all_of_the_energy(target, on, most_kl, tmp_path):
    """At a loudness of 200 they have 99.9%. The build finds that the norms' matrices need 16 bits."""
    model = with_outliers(tmp_path / "model", 200)
    result = build(model, tmp_path / "bundle", target=target)
    assert result.verdict == "good"
    assert any(repair.startswith("More bits went to") and "_post.weight" in repair for repair in result.repairs)
    assert mean_kl(bundle_logits(result.output, TOKENS, on), transformers_logits(model, TOKENS)) < most_kl


@pytest.mark.slow
def test_those_outliers_do_overflow_unless_the_stream_is_scaled(tmp_path, monkeypatch, empty_cache):
    monkeypatch.setattr(GpuWeights, "stream_scale", 1.0)
    model = with_outliers(tmp_path / "model", 30)
    with pytest.raises(InputError, match="fp16 ends at"):
        build(model, tmp_path / "bundle", backend="gpu")


@pytest.mark.slow
def test_the_decoder_of_a_multimodal_checkpoint(tmp_path):
    transformers = pytest.importorskip("transformers")
    alone = tiny.write_model(tmp_path / "alone", NEWER["gemma3"])
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=dict(NEWER["gemma3"]), vision_config=vision)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(transformers.AutoModel.from_pretrained(alone).state_dict())
    whole.save_pretrained(tiny.write_tokenizer(tmp_path / "whole"))
    np.testing.assert_array_equal(float_logits(tmp_path / "whole"), float_logits(alone))
    assert build(tmp_path / "whole", tmp_path / "bundle", backend="gpu").warnings == ()


def test_gpt2_as_it_was_first_published(tmp_path):
    """With the causal mask of each layer among its tensors, and settings for heads that it does not have."""
    extra = {"n_ctx": 256, "summary_type": "cls_index", "summary_first_dropout": 0.1, "task_specific_params": {"a": 1}}
    old = tiny.write_model(tmp_path / "old", NEWER["gpt2"] | extra)
    masks = {f"h.{layer}.attn.bias": np.tri(256, dtype=np.uint8)[None, None] for layer in range(2)}
    save_file(load_file(old / "model.safetensors") | masks, old / "model.safetensors")
    assert open_llm(old).config.unread_settings == ()
    np.testing.assert_array_equal(float_logits(old), float_logits(tiny.write_model(tmp_path / "new", NEWER["gpt2"])))


@pytest.mark.parametrize(
    ("model_type", "harmless", "refused"),
    [
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False}, {"full_attn_mod": 2}),
        ("gemma2", {"sliding_window_size": 4096, "cache_implementation": "hybrid"}, {"hidden_activation": "relu"}),
        ("gemma3_text", {"attn_logit_softcapping": None}, {"use_bidirectional_attention": True}),
        ("smollm3", {"max_window_layers": 28}, {"no_rope_layers": [1]}),
        ("gpt2", {"reorder_and_upcast_attn": True}, {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_settings_that_published_checkpoints_have(model_type, harmless, refused):
    assert parse_config(tiny.config(model_type, **harmless), "model").unread_settings == ()
    with pytest.raises(InputError, match=f"{next(iter(refused))}|{json.dumps(next(iter(refused.values())))}"):
        parse_config(tiny.config(model_type, **refused), "model")
