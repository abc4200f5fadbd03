"""Every family and RoPE scaling, held to `transformers`: the float model, the bundle on the CPU, and the emulator."""

import numpy as np
import pytest

import inlay
from inlay.load.models.llm import open_llm
from inlay.models.reference import FloatModel
from inlay.models.rope import SCALINGS
from inlay.tasklib.generation.sequence import TokenSequence
from tests.support import tiny
from tests.support.families import COMPILED, FLOAT_ONLY
from tests.support.language_models import CONTEXT, build, load_model
from tests.support.logits import (
    TOKENS,
    bundle_logits,
    float_logits,
    transformers_logits,
    transformers_mixed_logits,
    worst_sqnr,
)
from tests.support.vendors import needs_emulator


@pytest.mark.slow_after(6)
@pytest.mark.parametrize("name", [*COMPILED, *FLOAT_ONLY])
def test_the_float_model_equals_transformers(name, tmp_path):
    folder = tiny.write_model(tmp_path, (COMPILED | FLOAT_ONLY)[name])
    np.testing.assert_allclose(float_logits(folder), transformers_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("dtype", tiny.DTYPES)
@pytest.mark.parametrize("shards", [1, 3])
def test_every_storage_type_sharded_or_not(dtype, shards, tmp_path):
    folder = tiny.write_model(tmp_path, dtype=dtype, shards=shards)
    np.testing.assert_allclose(float_logits(folder), transformers_logits(folder, TOKENS), atol=2e-4)


@pytest.mark.slow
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
    # A head of the delta rule is normalized, which magnifies the rounding wherever a random query finds little.
    least_db = {"phi3 partial long": 19, "qwen3_5_text": 16}.get(request.param, 20)
    return folder / "bundle", transformers_mixed_logits(model, TOKENS), least_db


@pytest.mark.compiler
@pytest.mark.slow_after(2)
@pytest.mark.parametrize("on", ["cpu", pytest.param("emulator", marks=needs_emulator)])
def test_the_bundle_follows_transformers_to_the_end_of_its_context(family, on):
    bundle, expected, least_db = family
    assert worst_sqnr(bundle_logits(bundle, TOKENS, on), expected) > least_db


LONG = COMPILED["phi3 partial long"]  # Its short factors end at 32 tokens.


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_verify_sees_a_fault_in_the_graphs_rope_tables(model, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setitem(SCALINGS, "default", lambda rope, frequencies, length: (frequencies / 2, 1.0))
    build(model, tmp_path / "bundle", backend="gpu")
    assert inlay.verify(tmp_path / "bundle", tokens=CONTEXT).kl > 0.1
