"""Open a language model, in whichever form it was saved."""

import os

from inlay.errors import InputError
from inlay.load.checkpoint import INDEX, SINGLE_FILE
from inlay.load.genai_export import GenaiExport, open_export
from inlay.load.source import CONFIG, GENAI_CONFIG, open_source
from inlay.load.transformers_folder import GENERATION_CONFIG, TransformersFolder, open_transformers_folder
from inlay.models import tokenizer

LlmSource = TransformersFolder | GenaiExport


def open_llm(model: str | os.PathLike[str], revision: str | None = None) -> LlmSource:
    source = open_source(model, (CONFIG, GENERATION_CONFIG, INDEX, GENAI_CONFIG, *tokenizer.FILES), revision)

    def has(name: str) -> bool:
        return (source.folder / name).is_file()

    # Exports often carry a copy of config.json. Where both forms are whole, the float weights are the better start.
    if has(GENAI_CONFIG) and not (has(CONFIG) and (has(SINGLE_FILE) or has(INDEX))):
        opened: LlmSource = open_export(source)
    elif has(CONFIG):
        opened = open_transformers_folder(source)
    else:
        raise InputError(
            f"{source.name} has no {CONFIG} and no {GENAI_CONFIG}.",
            "name a model saved by `transformers`, or by onnxruntime-genai's model builder",
        )
    highest = opened.tokenizer.highest_id
    vocab_size = opened.config.vocab_size
    if highest >= vocab_size:
        raise InputError(
            f'the tokenizer of {source.name} has ids up to {highest}, but "vocab_size" is {vocab_size}.',
            "use the tokenizer that belongs to this model",
        )
    return opened
