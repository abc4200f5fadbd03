"""Whisper's features, graphs and grammar, held to `transformers`."""

import dataclasses
import types

import numpy as np
import pytest

from inlay import InputError
from inlay.graph.cpu import CpuModel
from inlay.load.models.pretrained import find_pretrained
from inlay.load.models.whisper import open_whisper
from inlay.models.whisper.features import features
from inlay.models.whisper.graphs import decoder_graph
from inlay.tasks.speech.calibration import condition_on
from inlay.tasks.speech.float_model import float_model
from tests.support import tiny_whisper
from tests.support.folders import edit_json
from tests.support.logits import worst_sqnr
from tests.support.tiny_whisper import END, FIRST_TIME, NO_TIMES, RATE, START, babble, forced_logits

TOKENS = [START, *np.random.default_rng(0).integers(0, FIRST_TIME + 50, 31).tolist()]


def opened(folder):
    return open_whisper(find_pretrained(str(folder), None))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("bins", [80, 128])
def test_features(bins):
    library = pytest.importorskip("transformers").WhisperFeatureExtractor(bins)
    sound = babble(7) + np.random.default_rng(0).normal(size=7 * RATE).astype(np.float32) / 1000
    expected = library(sound, sampling_rate=RATE, return_tensors="np").input_features
    np.testing.assert_allclose(features(sound, bins, 30 * RATE), expected, atol=2e-4)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"num_mel_bins": 128, "encoder_layers": 3, "decoder_layers": 1},
        {"decoder_attention_heads": 1, "tie_word_embeddings": False},
    ],
    ids=["usual", "turbo and distilled", "other heads, untied"],
)
def test_every_position_has_the_librarys_logits(sizes, tmp_path):
    torch = pytest.importorskip("torch")
    whisper = opened(tiny_whisper.write_model(tmp_path, **sizes))
    library = pytest.importorskip("transformers").WhisperForConditionalGeneration.from_pretrained(tmp_path)
    heard = torch.tensor(features(babble(3), whisper.config.num_mel_bins, 4 * RATE))
    with torch.no_grad():
        expected = library(heard, decoder_input_ids=torch.tensor([TOKENS])).logits[0].numpy()
    assert worst_sqnr(forced_logits(float_model(whisper, whisper.weights()), babble(3), TOKENS), expected) > 80


def test_conditioning_changes_no_logit_and_brings_keys_and_values_within_one(tmp_path):
    whisper = opened(tiny_whisper.write_model(tmp_path))
    weights = whisper.weights()
    weights["decoder.layers.1.encoder_attn.v_proj.bias"][3] = 40
    before = float_model(whisper, dict(weights))
    condition_on(whisper, weights, [babble(3, seed) for seed in range(3)])
    after = float_model(whisper, weights)
    assert worst_sqnr(*(forced_logits(model, babble(3, 9), TOKENS) for model in (after, before))) > 70
    for array in after.encoder({"features": features(babble(3, 1), 80, 4 * RATE)}).values():
        assert 0.3 < np.abs(array).max() < 1


@pytest.mark.slow
def test_the_grammar_of_times_is_the_librarys(tmp_path):
    torch = pytest.importorskip("torch")
    processors = pytest.importorskip("transformers.generation.logits_process")
    config = types.SimpleNamespace(
        no_timestamps_token_id=NO_TIMES, eos_token_id=END, bos_token_id=END, max_initial_timestamp_index=50
    )
    library = processors.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    tokens = opened(tiny_whisper.write_model(tmp_path)).tokens
    random = np.random.default_rng(0)
    for _ in range(30):
        written = []
        while len(written) < 20 and END not in written:
            logits = random.normal(size=tiny_whisper.SIZES["vocab_size"]).astype(np.float32) * 3
            logits[FIRST_TIME:] -= np.arange(len(logits) - FIRST_TIME) / 50
            ours = tokens.allowed(logits, written)
            logits[[40, *range(END + 1, FIRST_TIME)]] = -np.inf
            expected = library(torch.tensor([[START, *written]]), torch.tensor(logits[None]))[0].numpy()
            assert np.array_equal(ours, expected)
            written.append(int(ours.argmax()))


def test_languages(tmp_path):
    tokens = opened(tiny_whisper.write_model(tmp_path / "many")).tokens
    assert [tokens.checked_language(each) for each in (None, "de", "DE-at", "yue")] == [None, "de", "de", "yue"]
    with pytest.raises(InputError, match=r"no language 'German'.\n.*de, en, yue"):
        tokens.checked_language("German")
    english = opened(tiny_whisper.write_model(tmp_path / "one", is_multilingual=False)).tokens
    assert english.checked_language(None) == english.checked_language("en") == "en"
    with pytest.raises(InputError, match="codes: en"):
        english.checked_language("de")


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"d_model": 63}, "do not divide"),
        ("config.json", {"decoder_layers": 3}, 'no tensor "decoder.layers.2'),
        ("config.json", {"activation_function": "relu"}, "activation_function"),
        ("config.json", {"vocab_size": 200}, "<|endoftext|>"),
        ("generation_config.json", {"suppress_tokens": "none"}, "suppress_tokens"),
        ("preprocessor_config.json", {"sampling_rate": 8000}, "sampling_rate"),
    ],
)
def test_a_checkpoint_that_is_not_whispers_is_refused(file, change, words, tmp_path):
    (tiny_whisper.write_model(tmp_path) / "preprocessor_config.json").write_text("{}")
    edit_json(tmp_path / file, lambda document: document.update(change))
    with pytest.raises(InputError) as error:
        opened(tmp_path).weights()
    assert words in error.value.cause


def test_the_decoder_for_fp16_has_no_gelu_and_the_same_logits(tmp_path):
    whisper = opened(tiny_whisper.write_model(tmp_path))
    weights = whisper.weights()
    weights["decoder.layers.0.fc1.weight"] *= 4  # to reach beyond the tail's end
    plain = float_model(whisper, weights)
    graph = decoder_graph(whisper.config, weights, for_fp16=True)
    assert "Gelu" not in {node.op_type for node in graph.graph}
    spelled = dataclasses.replace(plain, decoder=CpuModel(graph).run)
    assert worst_sqnr(*(forced_logits(model, babble(3), TOKENS) for model in (spelled, plain))) > 70
