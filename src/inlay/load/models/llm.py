"""Open a language model, in whichever form it was saved."""

import os

from inlay.errors import InputError
from inlay.load.models.adapter import Adapter, open_adapter
from inlay.load.models.checkpoint import INDEX, SINGLE_FILE, shard_names
from inlay.load.models.genai_export import GenaiExport, open_export
from inlay.load.models.other_formats import refuse_by_files
from inlay.load.models.source import ADAPTER_CONFIG, CONFIG, GENAI_CONFIG, Source, open_source
from inlay.load.models.transformers_folder import GENERATION_CONFIG, TransformersFolder, open_transformers_folder
from inlay.models.tokenizer.files import FILES as TOKENIZER_FILES
from inlay.models.tokenizer.files import TOKENIZER

LlmSource = TransformersFolder | GenaiExport
_SMALL_FILES = (CONFIG, GENERATION_CONFIG, INDEX, GENAI_CONFIG, *TOKENIZER_FILES)
_NAME_BOTH = "name the base model, and add --adapter"


def open_llm(
    model: str | os.PathLike[str],
    revision: str | None = None,
    adapter: str | None = None,
    adapter_revision: str | None = None,
) -> LlmSource:
    """Open `model` with `adapter` merged in. `model` may itself be an adapter, or have one in its folder."""
    source = open_source(model, _SMALL_FILES, revision)
    is_transformers = source.has(CONFIG) and source.has(TOKENIZER)
    if not (is_transformers or source.has(GENAI_CONFIG) or source.has(ADAPTER_CONFIG)):
        refuse_by_files(source.name, source.folder, source.revision)

    to_merge = None
    if adapter is not None:
        to_merge = open_adapter(open_source(adapter, TOKENIZER_FILES, adapter_revision))
    elif source.has(ADAPTER_CONFIG):
        to_merge = open_adapter(source)
        if not source.has(GENAI_CONFIG) and not _can_fetch_checkpoint(source):
            source = _base_of(to_merge)
    if to_merge and source.has(ADAPTER_CONFIG) and source.name != to_merge.source.name:
        raise InputError(
            f"{source.name} has an adapter of its own, and {to_merge.source.name} is another.",
            "merge the first with `peft`, or name a base model that has none",
        )

    opened = _open_by_form(source, to_merge)
    _check_vocabulary(opened)
    return opened


def adapter_of(source: LlmSource) -> Adapter | None:
    if isinstance(source, TransformersFolder):
        return source.adapter
    return None


def _open_by_form(source: Source, adapter: Adapter | None) -> LlmSource:
    # Exports often carry a copy of config.json. Where both forms are whole, the float weights are the better start.
    if source.has(GENAI_CONFIG) and not _has_checkpoint(source):
        if adapter:
            raise InputError(f"an adapter cannot be merged into the export {source.name}.", _NAME_BOTH)
        return open_export(source)
    if source.has(CONFIG):
        return open_transformers_folder(source, adapter)
    raise InputError(
        f"{source.name} has no {CONFIG} and no {GENAI_CONFIG}.",
        "name a model saved by `transformers`, or by onnxruntime-genai's model builder",
    )


def _check_vocabulary(opened: LlmSource) -> None:
    vocab_size = opened.config.vocab_size
    if opened.tokenizer.highest_ordinary_id >= vocab_size:  # An added token beyond it does no harm until it is used.
        highest = opened.tokenizer.highest_id
        raise InputError(
            f'the tokenizer of {opened.source.name} has ids up to {highest}, but "vocab_size" is {vocab_size}.',
            "use the tokenizer that belongs to this model",
        )


def _has_checkpoint(source: Source) -> bool:
    return source.has(CONFIG) and (source.has(SINGLE_FILE) or source.has(INDEX))


def _can_fetch_checkpoint(source: Source) -> bool:
    if source.has(CONFIG):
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
