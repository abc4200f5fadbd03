"""Each setting of a Whisper checkpoint gives what `transformers` gives, or is refused by name."""

import dataclasses
import importlib
import inspect
import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from inlay import InputError
from inlay.load.models.whisper_settings import GENERATION_KEYS, config_keys, feature_keys
from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.features import features
from inlay.models.whisper.languages import CODES
from inlay.tasks.speech.decoding import decode_window
from inlay.tasks.speech.float_model import float_model
from tests.support.folders import edit_json
from tests.support.tiny_whisper import END, ENGLISH, FIRST_TIME, GERMAN, NO_TIMES, RATE, TRANSCRIBE, babble
from tests.support.whisper_checkpoints import GENERATION, PUBLISHED, TRANSLATE, model_with, opened

NEW_TOKENS = 8


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


def our_tokens(folder):
    whisper = opened(folder)
    model = float_model(whisper, whisper.weights())
    fed = []

    def decoder(inputs):
        fed.append(inputs["token"].item())
        return model.decoder(inputs)

    watched = dataclasses.replace(model, decoder=decoder)
    heard = decode_window(watched, watched.new_sequence(), babble(3), whisper.tokens.checked_language(None))
    return fed[: len(whisper.tokens.prompt(heard.language)) + NEW_TOKENS]


def librarys_tokens(transformers, folder):
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    heard = extractor(babble(3), sampling_rate=RATE, return_tensors="pt").input_features
    tokens = model.generate(heard, return_timestamps=True, max_new_tokens=NEW_TOKENS, force_unique_generate_call=True)
    return [token for token in tokens[0].tolist() if token != END]


def test_every_key_of_the_library_is_classified(transformers):
    generation = set(transformers.GenerationConfig().to_dict())
    source = inspect.getsource(importlib.import_module("transformers.models.whisper.generation_whisper"))
    generation |= set(re.findall(r'generation_config(?:\.|, ")([a-z][a-z_]+)\b(?!\()', source)) - {"json"}
    assert {"language", "num_beams", "alignment_heads"} <= generation
    assert [key for key in generation if key not in GENERATION_KEYS] == []

    ours = WhisperConfig()
    config = transformers.WhisperConfig()
    names = {*config.to_dict(), *config.attribute_map, *(field.name for field in dataclasses.fields(config))}
    assert [key for key in names if key not in config_keys(ours) and key not in GENERATION_KEYS] == []
    assert ours.model_dump() == {key: getattr(config, key) for key in WhisperConfig.model_fields}

    extractor = transformers.WhisperFeatureExtractor()
    names = {*extractor.to_dict(), *inspect.signature(type(extractor)).parameters} - {"kwargs"}
    assert [key for key in names if key not in feature_keys(ours)] == []
    assert feature_keys(ours).only_at.items() <= extractor.to_dict().items()
    assert CODES == importlib.import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE


SAME = {
    "as published": {},
    "a language's name": {"generation": {"language": "German"}},
    "a language's code": {"generation": {"language": "yue", "task": "transcribe"}},
    "a language's token": {"generation": {"language": "<|en|>"}},
    "translation": {"generation": {"language": "de", "task": "translate"}},
    "translation of any language": {"generation": {"task": "translate"}},
    "forced tokens": {"generation": {"forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE], [3, NO_TIMES]]}},
    "forced tokens in the config": {
        "generation": {"forced_decoder_ids": None},
        "config": {"forced_decoder_ids": [[1, GERMAN], [2, TRANSCRIBE]]},
    },
    "forced tokens beside a task": {
        "generation": {"task": "transcribe", "forced_decoder_ids": [[1, GERMAN], [2, TRANSLATE]]}
    },
    "fewer languages": {"generation": {"lang_to_id": {"<|de|>": GERMAN}}},
    "suppressed tokens": {"generation": {"suppress_tokens": [-1, *range(200), *PUBLISHED["suppress_tokens"]]}},
    "suppressed tokens in the config": {"config": {"suppress_tokens": list(range(250)), "num_beams": 3}},
    "a first time": {"generation": {"max_initial_timestamp_index": 1}},
    "any first time": {"generation": {"max_initial_timestamp_index": None}},
    "harmless": {
        "generation": {
            "do_sample": True,
            "temperature": 5.0,
            "top_k": 99,
            "top_p": 0.9,
            "compression_ratio_threshold": 0.1,
            "return_timestamps": False,
            "renormalize_logits": True,
            "length_penalty": 2.0,
            "use_cache": False,
        },
        "config": {"dropout": 0.5, "decoder_layerdrop": 0.9, "apply_spec_augment": True, "num_hidden_layers": 2},
        "extractor": {"do_normalize": True, "n_samples": 5, "nb_max_frames": 5, "mel_filters": [[1.0]]},
    },
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("case", SAME)
def test_a_setting_gives_the_librarys_tokens(case, transformers, tmp_path):
    folder = model_with(tmp_path, **SAME[case])
    assert our_tokens(folder) == librarys_tokens(transformers, folder)


@pytest.mark.slow
def test_an_english_model_with_its_settings_in_the_config(transformers, tmp_path):
    folder = model_with(tmp_path, {"is_multilingual": False, "forced_decoder_ids": [[1, NO_TIMES]]})
    edit_json(folder / GENERATION, lambda document: [document.pop(key) for key in ("lang_to_id", "task_to_id")])
    assert our_tokens(folder) == librarys_tokens(transformers, folder)
    (folder / GENERATION).unlink()
    edit_json(folder / "config.json", lambda document: document.update(suppress_tokens=[7, 9]))
    assert opened(folder).tokens.suppressed == (7, 9)


@pytest.mark.slow
def test_a_head_in_the_checkpoint_is_used_though_the_config_ties_it(transformers, tmp_path):
    folder = model_with(tmp_path)
    tied = our_tokens(folder)
    weights = load_file(folder / "model.safetensors")
    weights["proj_out.weight"] = np.roll(weights["model.decoder.embed_tokens.weight"], 1, axis=1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert tied != our_tokens(folder) == librarys_tokens(transformers, folder)


@pytest.mark.slow
def test_what_the_library_saves_is_read(transformers, tmp_path):
    folder = model_with(tmp_path / "model", {"language": "german"})
    transformers.WhisperForConditionalGeneration.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    extractor = transformers.WhisperFeatureExtractor(chunk_length=4)
    tokenizer = transformers.WhisperTokenizer.from_pretrained(folder)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(tmp_path / "saved")
    assert our_tokens(tmp_path / "saved") == our_tokens(folder)
    expected = extractor(babble(3), sampling_rate=RATE, return_tensors="np").input_features
    np.testing.assert_allclose(features(babble(3), 80, 4 * RATE), expected, atol=2e-3)
    edit_json(tmp_path / "saved/processor_config.json", lambda saved: saved["feature_extractor"].update(dither=0.1))
    with pytest.raises(InputError, match=r'"dither" in the processor_config\.json'):
        opened(tmp_path / "saved")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("generation", "num_beams", 5),
        ("generation", "repetition_penalty", 1.2),
        ("generation", "bad_words_ids", [[7]]),
        ("generation", "forced_eos_token_id", 0),
        ("generation", "condition_on_prev_tokens", True),
        ("generation", "no_speech_threshold", 0.2),
        ("generation", "a_setting_of_next_year", 1),
        ("generation", "language", "klingon"),
        ("generation", "language", "french"),
        ("generation", "task", "summarize"),
        ("generation", "eos_token_id", [END, 7]),
        ("generation", "decoder_start_token_id", END),
        ("generation", "no_timestamps_token_id", NO_TIMES + 1),
        ("generation", "task_to_id", {"transcribe": TRANSLATE}),
        ("generation", "lang_to_id", {"<|en|>": 9999}),
        ("generation", "forced_decoder_ids", [[1, ENGLISH], [2, TRANSCRIBE], [3, 97]]),
        ("generation", "forced_decoder_ids", [[1, ENGLISH], [3, NO_TIMES]]),
        ("generation", "suppress_tokens", [END]),
        ("generation", "begin_suppress_tokens", [FIRST_TIME]),
        ("config", "quantization_config", {"bits": 4}),
        ("config", "num_hidden_layers", 1),
        ("extractor", "feature_size", 128),
        ("extractor", "chunk_length", 30),
        ("extractor", "padding_side", "left"),
        ("extractor", "padding_value", 0.5),
        ("extractor", "feature_extractor_type", "Wav2Vec2FeatureExtractor"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(file, key, value, tmp_path):
    with pytest.raises(InputError, match=f'"{key}"'):
        opened(model_with(tmp_path, **{file: {key: value}}))


def test_a_callers_language_overrides_the_models(tmp_path):
    tokens = opened(model_with(tmp_path, {"language": "german"})).tokens
    assert [tokens.checked_language(given) for given in (None, "en")] == ["de", "en"]


@pytest.mark.slow
def test_older_tokenizer_files_give_the_librarys_tokenizer(transformers, tmp_path):
    folder = model_with(tmp_path)
    expected = opened(folder).tokens
    definition = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").unlink()
    vocabulary = {token: number for token, number in definition["model"]["vocab"].items() if number <= END}
    vocabulary["th"] = vocabulary.pop("~")
    added = {token["content"]: token["id"] for token in definition["added_tokens"][1:]}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "added_tokens.json").write_text(json.dumps(added, sort_keys=True))
    (folder / "merges.txt").write_text("#version: 0.2\nt h\n")

    whisper = opened(folder)
    library = transformers.WhisperTokenizer.from_pretrained(folder)
    tokens = library("Grüße, the 世界 <|de|>", add_special_tokens=False).input_ids
    assert (whisper.tokens, whisper.tokenizer.encode("Grüße, the 世界 <|de|>")) == (expected, tokens)
    assert whisper.tokenizer.decode(tokens[:-1]) == library.decode(tokens[:-1]) == "Grüße, the 世界 "

    (folder / "merges.txt").write_text("no such\n")
    with pytest.raises(InputError, match=r"vocab\.json, with its merges\.txt, is not a tokenizer"):
        opened(folder)
