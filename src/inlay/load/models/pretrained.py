"""A published model that is no language model: a folder or a hub name, and what its own files say of it."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.files import read_json_object
from inlay.load.models.checkpoint import INDEX, shard_names
from inlay.load.models.network import NetworkFile, find_network, names_a_file
from inlay.load.models.onnx_file import inside
from inlay.load.models.sentence_modules import MODULES
from inlay.load.models.source import ADAPTER_CONFIG, CONFIG, GENAI_CONFIG, Source, open_source
from inlay.models.families import FAMILIES
from inlay.models.tokenizer.files import ADDED_TOKENS, SETTINGS, SPECIAL_TOKENS, TOKENIZER, optional_json
from inlay.models.tokenizer.settled import SettledTokenizer, settle_tokenizer

_PREPROCESSOR_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"
IMAGE_PROCESSORS = (_PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG)
VOCABULARIES = (TOKENIZER, "vocab.txt", "vocab.json", "spiece.model", "spm.model", "sentencepiece.bpe.model")
_DESCRIPTIONS = (CONFIG, GENAI_CONFIG, INDEX, MODULES, *IMAGE_PROCESSORS)
_TOKENIZER_FILES = (*VOCABULARIES, SETTINGS, "merges.txt", SPECIAL_TOKENS, ADDED_TOKENS)
_LANGUAGE_MODEL_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Pretrained:
    source: Source
    config: dict[str, Any]
    onnx: NetworkFile | None  # With none, its PyTorch weights are exported.

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def architecture(self) -> str:
        """The class in `transformers`, or "" for a model of `timm`."""
        names = self.config.get("architectures")
        if self.is_timm or not isinstance(names, list) or not names:
            return ""
        return str(names[0])

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config and "pretrained_cfg" in self.config

    @property
    def is_whisper(self) -> bool:
        return self.architecture == "WhisperForConditionalGeneration"

    @functools.cached_property
    def image_processor(self) -> dict[str, Any]:
        """The image processor's settings, from a file of their own or from that of the whole processor."""
        own_file = self.settings(_PREPROCESSOR_CONFIG)
        settings = self.settings(_PROCESSOR_CONFIG).get("image_processor") or own_file
        # A model of sound keeps the settings of its feature extractor under the same file name.
        if not isinstance(settings, dict) or "sampling_rate" in settings:
            return {}
        return settings

    @property
    def takes_images(self) -> bool:
        return self.is_timm or bool(self.image_processor)

    @functools.cached_property
    def takes_text(self) -> bool:
        self.source.fetch(_TOKENIZER_FILES, are_small=True)
        return any(self.has(file) for file in VOCABULARIES)

    @property
    def labels(self) -> dict[int, str]:
        given = self.config.get("id2label")
        if not isinstance(given, dict):
            return {}
        return {int(index): str(label) for index, label in given.items() if index.isdecimal()}

    def has(self, file: str) -> bool:
        return self.source.has(file)

    def file(self, name: str) -> Path:
        """One of its files, fetched if it is on the hub. The name may come from another of its files."""
        path = inside(self.source.folder, name, self.source.folder / CONFIG)
        self.source.fetch([name], are_small=True)
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is nothing if the model has no such file."""
        if name in _DESCRIPTIONS:  # These were fetched when the model was found.
            return optional_json(self.source.folder / name)
        return optional_json(self.file(name))

    def tokenizer(self) -> str:
        return self.settled_tokenizer.definition

    @functools.cached_property
    def settled_tokenizer(self) -> SettledTokenizer:
        if not self.takes_text or not self.has(TOKENIZER):
            raise InputError(
                f"{self.name} has no {TOKENIZER}.", "`AutoTokenizer.save_pretrained` writes one from older files"
            )
        return settle_tokenizer(self.source.folder, self.config)

    def weight_files(self) -> list[Path]:
        """Fetch the safetensors files. A model that has only pickled weights has none."""
        names = shard_names(self.source.folder)
        self.source.fetch(names)
        if not all(self.has(name) for name in names):
            return []
        return [self.source.folder / name for name in names]

    def describing_files(self) -> list[Path]:
        return [self.source.folder / name for name in (*_DESCRIPTIONS, *_TOKENIZER_FILES) if self.has(name)]


def find_pretrained(name: str, revision: str | None) -> Pretrained | None:
    """The published model of that name. There is none for a file, a folder with no config, or a language model."""
    if names_a_file(name, revision):
        return None
    source = open_source(name, _DESCRIPTIONS, revision)
    if not source.has(CONFIG) or source.has(GENAI_CONFIG):
        return None
    model = Pretrained(source, read_json_object(source.folder / CONFIG), None)
    if not (model.architecture or model.is_timm) or _is_language_model(model):
        return None
    if model.has(ADAPTER_CONFIG):
        raise InputError(
            f"{source.name} holds an adapter, and only those of language models are merged.",
            "merge it with `peft`'s `merge_and_unload`, save the result, and build from that",
        )
    if model.is_whisper:
        return model
    onnx = find_network(name, source.revision)
    if onnx is None:
        return model
    # Without PyTorch only a tokenizer.json can be read, so with older files the weights are the better start.
    if model.takes_text and not model.has(TOKENIZER) and model.weight_files():
        return model
    return replace(model, onnx=onnx)


def pretrained_beside(file: NetworkFile) -> Pretrained | None:
    """The model whose config lies beside this ONNX file, or one folder up."""
    if file.hub:
        sources = [file.hub]
    else:
        sources = [Source(str(folder), folder, None) for folder in file.path.parents[:2]]
    for source in sources:
        source.fetch(_DESCRIPTIONS, are_small=True)
        if source.has(CONFIG):
            return Pretrained(source, read_json_object(source.folder / CONFIG), file)
    return None


def _is_language_model(model: Pretrained) -> bool:
    if model.has(MODULES) or model.architecture.endswith("Classification") or model.is_whisper:
        return False
    return model.architecture.endswith(_LANGUAGE_MODEL_SUFFIXES) or str(model.config.get("model_type")) in FAMILIES
