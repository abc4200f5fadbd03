"""What `transformers` makes of a recording with a Whisper model: its features, some logits, and the first tokens."""

import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def answer(question: LibraryQuestion) -> LibraryReply:
    details = question.details
    config = transformers.WhisperConfig.from_pretrained(question.path, **OWN_FILES_ONLY)
    config.encoder_layers = min(config.encoder_layers, details["most_layers"])
    config.decoder_layers = min(config.decoder_layers, details["most_layers"])
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        question.path, config=config, use_safetensors=True, dtype=torch.float32, **OWN_FILES_ONLY
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
    text_tokens = tokenizer(details["text"], add_special_tokens=False)["input_ids"]

    features = _features(question, config)
    with torch.no_grad():
        logits = model(features, decoder_input_ids=torch.tensor([details["forced"]])).logits[0]
    values = {
        "tokens": _first_tokens(model, features, details["new_tokens"]),
        "text_tokens": text_tokens,
        "text": tokenizer.decode(text_tokens),
    }
    return LibraryReply(values, {"features": features.numpy(), "logits": logits.numpy()})


def _features(question: LibraryQuestion, config: Any) -> Any:
    with wave.open(question.details["recording"]) as file:
        rate = file.getframerate()
        frames = file.readframes(file.getnframes())
    samples = np.frombuffer(frames, "<i2").astype(np.float32) / 32768
    if any(Path(question.path, name).is_file() for name in _PROCESSOR_FILES):
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(question.path, **OWN_FILES_ONLY)
    else:
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
    window = 2 * config.max_source_positions * extractor.hop_length
    return extractor(samples, sampling_rate=rate, max_length=window, return_tensors="pt").input_features


def _first_tokens(model: Any, features: Any, count: int) -> list[int] | None:
    """The prompt and what follows it, or None if the model's settings are too old for the library to give times."""
    settings = model.generation_config
    language_ids = getattr(settings, "lang_to_id", None) or {}
    languages = {number: token for token, number in language_ids.items()}
    lacks_its_languages = getattr(settings, "is_multilingual", True) and not languages
    if lacks_its_languages or not hasattr(settings, "no_timestamps_token_id"):
        return None
    # Special tokens are no part of a text, and on a sound without words a model may well choose one.
    special = range(np.max(settings.eos_token_id) + 1, settings.no_timestamps_token_id)
    options = {
        "suppress_tokens": [*(settings.suppress_tokens or ()), *special],
        "return_timestamps": True,
        "max_new_tokens": count,
        "force_unique_generate_call": True,
        "return_dict_in_generate": True,
    }
    tokens: list[int] = model.generate(features, **options)["sequences"][0].tolist()
    if tokens[1] in languages and tokens[2] not in settings.task_to_id.values():
        # Where the settings name no task, the library leaves it to its caller.
        again = model.generate(features, language=languages[tokens[1]], task="transcribe", **options)
        tokens = again["sequences"][0].tolist()
    return tokens
