"""Every family and RoPE scaling, held to `transformers`: the float model, the bundle on the CPU, and the emulator."""

import numpy as np
import pytest

import inlay
from inlay.load.models.llm import open_llm
from inlay.models.reference import FloatModel
from inlay.models.rope import SCALINGS
from inlay.tasklib.generation.sequence import TokenSequence
from tests.support import tiny
from tests.support.helpers import (
    CONTEXT,
    build,
    bundle_logits,
    load_model,
    needs_emulator,
    random_tokens,
    transformers_logits,
    transformers_mixed_logits,
    worst_sqnr,
)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def longrope(pairs, kind="longrope"):
    return {
        "type": kind,
        "short_factor": np.linspace(1, 2, pairs).tolist(),
        "long_factor": np.linspace(1.5, 9, pairs).tolist(),
    }


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


# One of each form of graph.
COMPILED = {
    "llama3 tied": tiny.config("llama", rope_scaling=LLAMA3, tie_word_embeddings=True, rope_theta=500.0),
    "llama biased": tiny.config("llama", attention_bias=True, mlp_bias=True, num_key_value_heads=6),
    "mistral window": tiny.config("mistral", sliding_window=11, head_dim=32, num_key_value_heads=1),
    "qwen2 yarn": tiny.config("qwen2", rope_scaling=YARN, sliding_window=4, use_sliding_window=False),
    "qwen3": tiny.config("qwen3", head_dim=24, rms_norm_eps=1e-2),
    "phi3 partial long": tiny.config(
        "phi3", partial_rotary_factor=0.75, rope_scaling=longrope(6), original_max_position_embeddings=32
    ),
}
# Their windows are longer than the first positions, and shorter than the last.
NEWER = {
    "gemma2": tiny.config(
        "gemma2",
        head_dim=16,
        query_pre_attn_scalar=6,
        sliding_window=21,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=6.0,
    ),
    "gemma3": tiny.config(
        "gemma3_text",
        head_dim=32,
        query_pre_attn_scalar=20,
        sliding_window=21,
        sliding_window_pattern=2,
        rope_theta=5000.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "smollm3": tiny.config("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=21),
    "granite": tiny.config(
        "granite", attention_multiplier=0.1, embedding_multiplier=4.0, residual_multiplier=0.6, logits_scaling=2.0
    ),
    "granite4": tiny.config(
        "granitemoehybrid",
        position_embedding_type="rope",
        rope_theta=500.0,
        attention_multiplier=0.1,
        embedding_multiplier=4.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        num_experts_per_tok=0,
        init_method="mup",
        normalization_function="rmsnorm",
    ),
    "gpt2": tiny.config("gpt2"),
}
COMPILED |= NEWER
COMPILED["granite4 no positions"] = NEWER["granite4"] | {"position_embedding_type": "nope"}
FLOAT_ONLY = {
    "llama": tiny.config("llama"),
    "linear": tiny.config("llama", rope_scaling={"type": "linear", "factor": 3.0}),
    "dynamic": tiny.config("llama", rope_scaling={"type": "dynamic", "factor": 3.0}),
    "rope_parameters": tiny.config("llama", rope_parameters={**LLAMA3, "rope_theta": 77.0}),
    "mistral no window": tiny.config("mistral", sliding_window=None),
    "yarn tuned": tiny.config(
        "qwen2", rope_scaling={**YARN, "beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 1.3}
    ),
    "yarn mscale": tiny.config("qwen3", rope_scaling={**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}),
    "qwen2 window from a layer": tiny.config("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3 layer types": tiny.config(
        "qwen3",
        attention_bias=True,
        use_sliding_window=True,
        sliding_window=9,
        layer_types=["sliding_attention", "full_attention"],
    ),
    "gemma2 as it comes": tiny.config("gemma2", head_dim=16, num_hidden_layers=3, sliding_window=9),
    "gemma3 as it comes": tiny.config("gemma3_text", head_dim=16, num_hidden_layers=7, sliding_window=9),
    "smollm3 listed": tiny.config("smollm3", num_hidden_layers=3, no_rope_layers=[0, 1, 0]),
    "granite as it comes": tiny.config("granite"),
    "granite4 as it comes": without(tiny.config("granitemoehybrid"), "shared_intermediate_size"),
    "granite4 null positions": NEWER["granite4"] | {"position_embedding_type": None},
    "granite4 biased and tied": NEWER["granite4"] | {"attention_bias": True, "tie_word_embeddings": True},
    "granite4 newer layer types": NEWER["granite4"] | {"layer_types": ["full_attention", "attention"]},
    "granite4 block types": without(NEWER["granite4"], "layer_types") | {"layers_block_type": ["full_attention"] * 2},
    "gpt2 unscaled": tiny.config("gpt2", scale_attn_weights=False, layer_norm_epsilon=0.1),
    "phi3 window": tiny.config("phi3", sliding_window=13),
    "phi3 short": tiny.config("phi3", rope_scaling=longrope(8), original_max_position_embeddings=CONTEXT),
    "phi3 su": tiny.config("phi3", rope_scaling=longrope(8, "su"), original_max_position_embeddings=32),
}
TOKENS = random_tokens(CONTEXT)


def float_logits(folder):
    return np.array(list(FloatModel(open_llm(folder).weights()).logits([TOKENS])))


@pytest.mark.parametrize("name", [*COMPILED, *FLOAT_ONLY])
def test_the_float_model_equals_transformers(name, tmp_path):
    folder = tiny.write_model(tmp_path, (COMPILED | FLOAT_ONLY)[name])
    np.testing.assert_allclose(float_logits(folder), transformers_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.parametrize("dtype", tiny.DTYPES)
@pytest.mark.parametrize("shards", [1, 3])
def test_every_storage_type_sharded_or_not(dtype, shards, tmp_path):
    folder = tiny.write_model(tmp_path, dtype=dtype, shards=shards)
    np.testing.assert_allclose(float_logits(folder), transformers_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.parametrize("name", COMPILED)
def test_a_folder_as_transformers_saves_it(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    folder, saved = tiny.write_model(tmp_path / "model", COMPILED[name]), tmp_path / "saved"
    transformers.AutoModelForCausalLM.from_pretrained(folder).save_pretrained(saved, max_shard_size="200KB")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(saved)
    np.testing.assert_array_equal(float_logits(saved), float_logits(folder))
    assert open_llm(saved).config.unread_settings == ()
    assert open_llm(saved).tokenizer.template.source == tiny.TEMPLATE


@pytest.fixture(scope="module", params=COMPILED)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("family")
    model = tiny.write_model(folder / "model", COMPILED[request.param])
    result = build(model, folder / "bundle")
    assert result.placement.cpu_nodes == 0
    # With LongRoPE's short factors, one position attends so sharply that the 8-bit cache leaves it at 20.0 dB.
    least_db = 19 if request.param == "phi3 partial long" else 20
    return folder / "bundle", transformers_mixed_logits(model, TOKENS), least_db


@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_the_bundle_follows_transformers_to_the_end_of_its_context(family, on):
    bundle, expected, least_db = family
    assert worst_sqnr(bundle_logits(bundle, TOKENS, on), expected) > least_db


LONG = COMPILED["phi3 partial long"]  # Its short factors end at 32 tokens.


@pytest.mark.parametrize("length", [20, 32, 33])
def test_the_float_model_chooses_longropes_factors_by_the_length_as_transformers_does(length, tmp_path):
    folder = tiny.write_model(tmp_path, LONG)
    ours = list(FloatModel(open_llm(folder).weights()).logits([TOKENS[:length]]))
    np.testing.assert_allclose(ours, transformers_logits(folder, TOKENS[:length]), atol=2e-4)


@pytest.fixture(scope="module")
def long_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("longrope")
    model = tiny.write_model(folder / "model", LONG)
    return model, build(model, folder / "bundle", backend="gpu", draft_length=6)


def test_a_long_longrope_bundle_matches_its_model_at_every_length(long_bundle):
    model, result = long_bundle
    assert (result.verdict, result.kl < 1e-4) == ("good", True)
    assert "onnxruntime-genai cannot" in result.warnings[0]
    sequence = TokenSequence(load_model(result.output))
    *_, logits = sequence.prefill(TOKENS[:29])
    for length in range(29, 37):
        assert worst_sqnr(logits.astype(np.float32), transformers_logits(model, TOKENS[:length])[-1:]) > 45
        logits = sequence.decode(TOKENS[length])
    sequence.rewind(10)
    assert worst_sqnr(sequence.decode(7).astype(np.float32), transformers_logits(model, [*TOKENS[:10], 7])[-1:]) > 45


@pytest.mark.parametrize("drafts", [False, True])
def test_an_answer_that_outgrows_longropes_short_factors_is_the_models(long_bundle, drafts):
    model, result = long_bundle
    start = "Short texts use other fac"
    with inlay.Session(result.output, drafts=drafts) as session:
        # The long prompt leaves a cache that starts as the short one does, and that has the other factors.
        for prompt in (start + "tors than long ones do.", start, start + "tors than long."):
            expected = list(prompt.encode())
            for _ in range(12):
                expected.append(int(transformers_logits(model, expected)[-1].argmax()))
            answer = session.complete(prompt, max_tokens=12)
            "".join(answer)
            assert answer.tokens == expected[len(prompt) :]


def test_verify_sees_a_fault_in_the_graphs_rope_tables(model, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setitem(SCALINGS, "default", lambda rope, frequencies, length: (frequencies / 2, 1.0))
    build(model, tmp_path / "bundle", backend="gpu")
    assert inlay.verify(tmp_path / "bundle", tokens=CONTEXT).kl > 0.1
