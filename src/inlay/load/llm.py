"""Open a language model. What is quick to check comes before what is slow to download."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.llm import tokenizer
from inlay.llm.config import DecoderConfig, parse_config
from inlay.llm.tokenizer import Tokenizer
from inlay.llm.weights import DecoderWeights
from inlay.load.checkpoint import INDEX, SafetensorsCheckpoint, shard_names
from inlay.load.source import Source, open_source

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class LlmSource:
    source: Source
    config: DecoderConfig
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]

    def weights(self) -> DecoderWeights:
        source = self.source
        source.fetch(shard_names(source.folder))
        return DecoderWeights(self.config, SafetensorsCheckpoint(source.folder, source.name), source.name)


def open_llm(model: str | os.PathLike[str], revision: str | None = None) -> LlmSource:
    source = open_source(model, (_CONFIG, _GENERATION_CONFIG, INDEX, *tokenizer.FILES), revision)
    if not (source.folder / _CONFIG).is_file():
        raise InputError(f"{source.name} has no {_CONFIG}.", "name a model saved in the `transformers` format")
    raw = read_json_object(source.folder / _CONFIG)
    config = parse_config(raw, source.name)
    text = Tokenizer(source.folder)
    if text.highest_id >= config.vocab_size:
        raise InputError(
            f'the tokenizer of {source.name} has ids up to {text.highest_id}, but "vocab_size" is {config.vocab_size}.',
            "use the tokenizer that belongs to this model",
        )
    generation_path = source.folder / _GENERATION_CONFIG
    generation = read_json_object(generation_path) if generation_path.is_file() else {}
    # Chat models often name their end-of-turn token in only one of the three.
    named = [*_listed(generation.get("eos_token_id")), *_listed(raw.get("eos_token_id")), *_listed(text.end_token)]
    if not all(type(token) is int for token in named):
        raise InputError(f'"eos_token_id" of {source.name} is not a token id or a list of them.', "correct it")
    return LlmSource(source, config, text, tuple(dict.fromkeys(t for t in named if 0 <= t < config.vocab_size)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
