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
from inlay.models.tokenizer.files import ADDED_TOKENS, SETTINGS, SPECIAL_TOKENS, TOKENIZER
from inlay.models.tokenizer.settled import SettledTokenizer, settle_tokenizer

IMAGE_PROCESSORS = ("preprocessor_config.json", "processor_config.json")
VOCABULARIES = (TOKENIZER, "vocab.txt", "vocab.json", "spiece.model", "spm.model", "sentencepiece.bpe.model")
_DESCRIPTIONS = (CONFIG, GENAI_CONFIG, INDEX, MODULES, *IMAGE_PROCESSORS)
_TOKENIZER_FILES = (*VOCABULARIES, SETTINGS, "merges.txt", SPECIAL_TOKENS, ADDED_TOKENS)
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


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
        return str(names[0]) if isinstance(names, list) and names and not self.is_timm else ""

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config and "pretrained_cfg" in self.config

    @property
    def is_whisper(self) -> bool:
        return self.architecture == "WhisperForConditionalGeneration"

    @functools.cached_property
    def image_processor(self) -> dict[str, Any]:
        alone, joined = map(self.settings, IMAGE_PROCESSORS)
        found = joined.get("image_processor") or alone
        return found if isinstance(found, dict) and "sampling_rate" not in found else {}

    @property
    def takes_images(self) -> bool:
        return self.is_timm or bool(self.image_processor)

    @functools.cached_property
    def takes_text(self) -> bool:
        self.source.fetch(_TOKENIZER_FILES, are_small=True)
        return any(map(self.has, VOCABULARIES))

    @property
    def labels(self) -> dict[int, str]:
        given = self.config.get("id2label")
        pairs = given.items() if isinstance(given, dict) else ()
        return {int(index): str(label) for index, label in pairs if index.isdecimal()}

    def has(self, file: str) -> bool:
        return (self.source.folder / file).is_file()

    def file(self, name: str) -> Path:
        """One of its files, fetched if it is on the hub. The name may come from another of its files."""
        path = inside(self.source.folder, name, self.source.folder / CONFIG)
        self.source.fetch([name], are_small=True)
        return path

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's content, which is nothing if the model has no such file."""
        path = self.source.folder / name if name in _DESCRIPTIONS else self.file(name)
        return read_json_object(path) if path.is_file() else {}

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
        return [self.source.folder / name for name in names] if all(map(self.has, names)) else []

    def describing_files(self) -> list[Path]:
        return [self.source.folder / name for name in (*_DESCRIPTIONS, *_TOKENIZER_FILES) if self.has(name)]


def find_pretrained(name: str, revision: str | None) -> Pretrained | None:
    """None for a single file, a folder with no config, and a language model."""
    if names_a_file(name, revision):
        return None
    source = open_source(name, _DESCRIPTIONS, revision)
    if not (source.folder / CONFIG).is_file() or (source.folder / GENAI_CONFIG).is_file():
        return None
    model = Pretrained(source, read_json_object(source.folder / CONFIG), None)
    if not (model.architecture or model.is_timm) or _generates(model):
        return None
    if model.has(ADAPTER_CONFIG):
        raise InputError(
            f"{source.name} holds an adapter, and only those of language models are merged.",
            "merge it with `peft`'s `merge_and_unload`, save the result, and build from that",
        )
    onnx = None if model.is_whisper else find_network(name, source.revision)
    # Without PyTorch only a tokenizer.json can be read, so with older files the weights are the better start.
    if onnx is None or (model.takes_text and not model.has(TOKENIZER) and model.weight_files()):
        return model
    return replace(model, onnx=onnx)


def pretrained_beside(file: NetworkFile) -> Pretrained | None:
    """The model whose config lies beside this ONNX file, or one folder up."""
    sources = [file.hub] if file.hub else [Source(str(folder), folder, None) for folder in file.path.parents[:2]]
    for source in sources:
        source.fetch(_DESCRIPTIONS, are_small=True)
        if (source.folder / CONFIG).is_file():
            return Pretrained(source, read_json_object(source.folder / CONFIG), file)
    return None


def _generates(model: Pretrained) -> bool:
    if model.has(MODULES) or model.architecture.endswith("Classification") or model.is_whisper:
        return False
    return model.architecture.endswith(_GENERATES) or str(model.config.get("model_type")) in FAMILIES
