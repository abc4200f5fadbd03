"""Open a model in the `transformers` format. What is quick to check comes before what is slow to download."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.models import packed_checkpoint
from inlay.load.models.adapter import Adapter, MergedCheckpoint
from inlay.load.models.checkpoint import SafetensorsCheckpoint, shard_names
from inlay.load.models.generation_config import GENERATION_KEYS, GenerationConfig, read_generation_config
from inlay.load.models.other_formats import refuse_by_files
from inlay.load.models.source import CONFIG, Source
from inlay.models.config import DecoderConfig
from inlay.models.config_json import parse_config
from inlay.models.reference import FloatModel
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.files import TOKENIZER
from inlay.models.weights import Checkpoint, CheckpointWeights, PlainlyNamed, plain_name

GENERATION_CONFIG = "generation_config.json"


@dataclass(frozen=True)
class TransformersFolder:
    source: Source
    config: DecoderConfig
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    generation: GenerationConfig
    packing: packed_checkpoint.Packing | None
    adapter: Adapter | None
    is_quantized: bool = False  # None of its integers are kept.

    def weights(self) -> CheckpointWeights:
        source = self.source
        config = self.config
        names = config.family.names

        def may_be_integers(name: str) -> object:
            return (self.packing and packed_checkpoint.is_packed(name)) or re.fullmatch(
                names.unused, plain_name(name, names)
            )

        stored = SafetensorsCheckpoint(source.folder, self._shards(), source.name, may_be_integers)
        checkpoint: Checkpoint = stored
        if self.packing:
            modules = (each for block in config.blocks for each in block.modules().items())
            biased = tuple(module for module, projections in modules if projections[0] in config.biased)
            checkpoint = packed_checkpoint.PackedCheckpoint(stored, self.packing, biased, source.name)
        checkpoint = plain = PlainlyNamed(checkpoint, config)
        if self.adapter:
            checkpoint = MergedCheckpoint(checkpoint, self.adapter, names)
        return CheckpointWeights(config, checkpoint, source.name, plain.as_saved)

    def model_files(self) -> list[Path]:
        """All that decides what the model computes."""
        own = [self.source.folder / name for name in (CONFIG, *self._shards())]
        return own + (self.adapter.files() if self.adapter else [])

    def _shards(self) -> list[str]:
        names = shard_names(self.source.folder)
        self.source.fetch(names)
        if not (self.source.folder / names[0]).is_file():
            refuse_by_files(self.source.name, self.source.folder, self.source.revision)
        return names

    def reference(self) -> FloatModel:
        return FloatModel(self.weights())


def open_transformers_folder(source: Source, adapter: Adapter | None) -> TransformersFolder:
    raw = read_json_object(source.folder / CONFIG)
    packing = packed_checkpoint.packing_of(raw, source.name)
    architecture = {key: value for key, value in raw.items() if key != packed_checkpoint.SETTING}
    if (source.folder / GENERATION_CONFIG).is_file():
        generation_file = GENERATION_CONFIG
        generation = read_json_object(source.folder / GENERATION_CONFIG)
    else:
        # Older models keep these settings in config.json, where `transformers` looks only if the other file is missing.
        generation_file = CONFIG
        generation = {key: value for key, value in raw.items() if key in GENERATION_KEYS}
        architecture = {key: value for key, value in architecture.items() if key not in GENERATION_KEYS}
    config = parse_config(architecture, source.name)
    if adapter:
        config = replace(config, vocab_size=adapter.vocab_size(config.family.names) or config.vocab_size)
    # A fine-tune that saved a tokenizer may have added tokens, or a chat template.
    own = adapter.source.folder if adapter and (adapter.source.folder / TOKENIZER).is_file() else source.folder
    tokenizer = Tokenizer.from_model(own, config.vocab_size)
    # Chat models often name their end-of-turn token in only one of the three.
    given = (generation.get("eos_token_id"), raw.get("eos_token_id"), tokenizer.end_token)
    named = [token for ids in given if ids is not None for token in (ids if isinstance(ids, list) else [ids])]
    if not all(type(token) is int for token in named):
        raise InputError(f'"eos_token_id" of {source.name} is not a token id or a list of them.', "correct it")
    ends = tuple(dict.fromkeys(token for token in named if 0 <= token < config.vocab_size))
    generation_config = read_generation_config(generation, generation_file, source.name, config.vocab_size)
    return TransformersFolder(source, config, tokenizer, ends, generation_config, packing, adapter)
