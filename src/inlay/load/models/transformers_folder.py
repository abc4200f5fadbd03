"""Open a model in the `transformers` format. What is quick to check comes before what is slow to download."""

import re
from collections.abc import Callable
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
    # A packed checkpoint is read as floats, so none of its integers are kept.
    is_quantized: bool = False

    def weights(self) -> CheckpointWeights:
        checkpoint, as_saved = self.checkpoint()
        return CheckpointWeights(self.config, checkpoint, self.source.name, as_saved)

    def checkpoint(self) -> tuple[Checkpoint, Callable[[str], str]]:
        """The tensors under plain names, with any adapter merged in, and what gives a name as it was saved."""
        source = self.source
        config = self.config
        names = config.family.names

        def may_be_integers(name: str) -> bool:
            if self.packing and packed_checkpoint.is_packed(name):
                return True
            return re.fullmatch(f"{names.unused}|{names.encoder}", plain_name(name, names)) is not None

        stored = SafetensorsCheckpoint(source.folder, self._shards(), source.name, may_be_integers)
        checkpoint: Checkpoint = stored
        if self.packing:
            checkpoint = packed_checkpoint.PackedCheckpoint(stored, self.packing, self._biased_modules(), source.name)
        plainly_named = PlainlyNamed(checkpoint, config)
        checkpoint = plainly_named
        if self.adapter:
            checkpoint = MergedCheckpoint(plainly_named, self.adapter, names)
        return checkpoint, plainly_named.as_saved

    def model_files(self) -> list[Path]:
        """The files that decide what the model computes."""
        files = [self.source.folder / name for name in (CONFIG, *self._shards())]
        if self.adapter:
            files += self.adapter.files()
        return files

    def _biased_modules(self) -> tuple[str, ...]:
        biased = []
        for spec in self.config.specs:
            for module, projections in spec.modules().items():
                if projections[0] in spec.biased and module not in biased:
                    biased.append(module)
        return tuple(biased)

    def _shards(self) -> list[str]:
        names = shard_names(self.source.folder)
        self.source.fetch(names)
        if not self.source.has(names[0]):
            refuse_by_files(self.source.name, self.source.folder, self.source.revision)
        return names

    def reference(self) -> FloatModel:
        return FloatModel(self.weights())


def open_transformers_folder(source: Source, adapter: Adapter | None) -> TransformersFolder:
    raw = read_json_object(source.folder / CONFIG)
    packing = packed_checkpoint.packing_of(raw, source.name)
    architecture = {key: value for key, value in raw.items() if key != packed_checkpoint.SETTING}
    if source.has(GENERATION_CONFIG):
        generation_file = GENERATION_CONFIG
        generation = read_json_object(source.folder / GENERATION_CONFIG)
    else:
        # Older models keep these settings in config.json, where `transformers` looks only if the other file is missing.
        generation_file = CONFIG
        generation = {key: value for key, value in raw.items() if key in GENERATION_KEYS}
        architecture = {key: value for key, value in architecture.items() if key not in GENERATION_KEYS}
    # Older releases of `transformers` wrote their defaults for generation into every section, where none reads them.
    for name, section in architecture.items():
        if name.endswith("_config") and isinstance(section, dict):
            architecture[name] = {key: value for key, value in section.items() if key not in GENERATION_KEYS}
    config = parse_config(architecture, source.name)
    if adapter:
        config = replace(config, vocab_size=adapter.vocab_size(config.family.names) or config.vocab_size)

    # A fine-tune that saved a tokenizer may have added tokens, or a chat template.
    tokenizer_folder = source.folder
    if adapter and adapter.source.has(TOKENIZER):
        tokenizer_folder = adapter.source.folder
    tokenizer = Tokenizer.from_model(tokenizer_folder, config.vocab_size)

    # Chat models often name their end-of-turn token in only one of these places.
    stated_ends = [generation.get("eos_token_id"), raw.get("eos_token_id"), tokenizer.end_token]
    if config.family.text_section:
        stated_ends.append(raw[config.family.text_section].get("eos_token_id"))
    end_tokens = _end_tokens(stated_ends, config.vocab_size, source.name)
    generation_config = read_generation_config(generation, generation_file, source.name, config.vocab_size)
    return TransformersFolder(source, config, tokenizer, end_tokens, generation_config, packing, adapter)


def _end_tokens(statements: list[object], vocab_size: int, where: str) -> tuple[int, ...]:
    """The tokens of the vocabulary among `statements`, each of which is a token, a list of them or None."""
    stated: list[object] = []
    for statement in statements:
        if isinstance(statement, list):
            stated += statement
        elif statement is not None:
            stated.append(statement)

    tokens = []
    for token in stated:
        if type(token) is not int:
            raise InputError(f'"eos_token_id" of {where} is not a token id or a list of them.', "correct it")
        if 0 <= token < vocab_size and token not in tokens:
            tokens.append(token)
    return tuple(tokens)
