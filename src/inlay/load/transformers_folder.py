"""Open a model in the `transformers` format. What is quick to check comes before what is slow to download."""

from dataclasses import dataclass
from pathlib import Path

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.checkpoint import SafetensorsCheckpoint, shard_names
from inlay.load.source import CONFIG, Source
from inlay.models.config import DecoderConfig, parse_config
from inlay.models.reference import FloatModel
from inlay.models.tokenizer import Tokenizer
from inlay.models.weights import CheckpointWeights

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class TransformersFolder:
    source: Source
    config: DecoderConfig
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    is_quantized: bool = False

    def weights(self) -> CheckpointWeights:
        source = self.source
        source.fetch(shard_names(source.folder))
        return CheckpointWeights(self.config, SafetensorsCheckpoint(source.folder, source.name), source.name)

    def model_files(self) -> list[Path]:
        """All that decides what the model computes."""
        return [self.source.folder / name for name in (CONFIG, *shard_names(self.source.folder))]

    def reference(self) -> FloatModel:
        return FloatModel(self.weights())


def open_transformers_folder(source: Source) -> TransformersFolder:
    raw = read_json_object(source.folder / CONFIG)
    config = parse_config(raw, source.name)
    tokenizer = Tokenizer(source.folder)
    generation_path = source.folder / GENERATION_CONFIG
    generation = read_json_object(generation_path) if generation_path.is_file() else {}
    # Chat models often name their end-of-turn token in only one of the three.
    given = (generation.get("eos_token_id"), raw.get("eos_token_id"), tokenizer.end_token)
    named = [token for ids in given if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    if not all(type(token) is int for token in named):
        raise InputError(f'"eos_token_id" of {source.name} is not a token id or a list of them.', "correct it")
    ends = tuple(dict.fromkeys(token for token in named if 0 <= token < config.vocab_size))
    return TransformersFolder(source, config, tokenizer, ends)
