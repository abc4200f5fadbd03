"""Open a language model, in whichever form it was saved."""

import os

from inlay.errors import InputError
from inlay.load.models.adapter import Adapter, open_adapter
from inlay.load.models.checkpoint import INDEX, SINGLE_FILE, shard_names
from inlay.load.models.genai_export import GenaiExport, open_export
from inlay.load.models.other_formats import refuse_by_files
from inlay.load.models.source import ADAPTER_CONFIG, CONFIG, GENAI_CONFIG, Source, open_source
from inlay.load.models.transformers_folder import GENERATION_CONFIG, TransformersFolder, open_transformers_folder
from inlay.models.tokenizer import files as tokenizer_files

LlmSource = TransformersFolder | GenaiExport
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, GENAI_CONFIG, *tokenizer_files.FILES)
_NAME_BOTH = "name the base model, and add --adapter"


def open_llm(
    model: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | None = None,
    adapter_revision: str | None = None,
) -> LlmSource:
    """`model` may be an adapter, or have one in its folder."""
    source = open_source(model, _SMALL_FILES, revision)
    if not any(_has(source, name) for name in (GENAI_CONFIG, ADAPTER_CONFIG)) and not _describes_a_model(source):
        refuse_by_files(source.name, source.folder, source.revision)
    merged = None if adapter is None else open_adapter(open_source(adapter, tokenizer_files.FILES, adapter_revision))
    if not merged and _has(source, ADAPTER_CONFIG):
        merged = open_adapter(source)
        if not _has(source, GENAI_CONFIG) and not _can_fetch_checkpoint(source):
            source = _base_of(merged)
    if merged and _has(source, ADAPTER_CONFIG) and source.name != merged.source.name:
        raise InputError(
            f"{source.name} has an adapter of its own, and {merged.source.name} is another.",
            "merge the first with `peft`, or name a base model that has none",
        )

    # Exports often carry a copy of config.json. Where both forms are whole, the float weights are the better start.
    if _has(source, GENAI_CONFIG) and not _has_checkpoint(source):
        if merged:
            raise InputError(f"an adapter cannot be merged into the export {source.name}.", _NAME_BOTH)
        opened: LlmSource = open_export(source)
    elif _has(source, CONFIG):
        opened = open_transformers_folder(source, merged)
    else:
        raise InputError(
            f"{source.name} has no {CONFIG} and no {GENAI_CONFIG}.",
            "name a model saved by `transformers`, or by onnxruntime-genai's model builder",
        )
    vocab_size = opened.config.vocab_size
    if opened.tokenizer.highest_ordinary_id >= vocab_size:  # An added token beyond it does no harm until it is used.
        highest = opened.tokenizer.highest_id
        raise InputError(
            f'the tokenizer of {source.name} has ids up to {highest}, but "vocab_size" is {vocab_size}.',
            "use the tokenizer that belongs to this model",
        )
    return opened


def _has(source: Source, name: str) -> bool:
    return (source.folder / name).is_file()


def _describes_a_model(source: Source) -> bool:
    return _has(source, CONFIG) and _has(source, tokenizer_files.TOKENIZER)


def _has_checkpoint(source: Source) -> bool:
    return _has(source, CONFIG) and (_has(source, SINGLE_FILE) or _has(source, INDEX))


def _can_fetch_checkpoint(source: Source) -> bool:
    if _has(source, CONFIG):
        source.fetch(shard_names(source.folder))
    return _has_checkpoint(source)


def _base_of(adapter: Adapter) -> Source:
    settings = adapter.settings
    if not settings.base_model_name_or_path:
        raise InputError(f"{adapter.source.name} is an adapter that does not name its base model.", _NAME_BOTH)
    try:
        return open_source(settings.base_model_name_or_path, _SMALL_FILES, settings.revision)
    except InputError as error:
        raise InputError(
            f"{adapter.source.name} is an adapter, whose base model cannot be opened: {error.cause}",
            f"{error.next_step}; or {_NAME_BOTH}",
        ) from None
