"""A Whisper checkpoint's tokenizer, and the tokens that its settings put before a transcript or keep out of one."""

import functools
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.files import json_bytes, read_text
from inlay.load.models.pretrained import Pretrained
from inlay.load.models.whisper_settings import GenerationSettings, read_generation, refusal
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.files import ADDED_TOKENS, FILES, TOKENIZER
from inlay.models.whisper.config import WhisperConfig
from inlay.models.whisper.languages import CODES
from inlay.models.whisper.tokens import ENGLISH, SpecialTokens

_VOCABULARY = "vocab.json"
_MERGES = "merges.txt"
_LEAST_MULTILINGUAL_VOCABULARY = 51865
_NAMED_TOKEN = re.compile(r"<\|([a-z]+)\|>")
# It makes the error for a key, from the key and the reason.
_Refuse = Callable[[str, str], InputError]


def read_tokenizer(model: Pretrained) -> Tokenizer:
    folder = model.source.folder
    model.source.fetch(FILES, are_small=True)
    if not model.has(TOKENIZER):
        model.source.fetch([_VOCABULARY, _MERGES, ADDED_TOKENS], are_small=True)
    if model.has(TOKENIZER) or not (model.has(_VOCABULARY) and model.has(_MERGES)):
        return Tokenizer.from_model(folder)

    # The older files are made into a tokenizer.json in a scratch folder, which no error may name.
    with tempfile.TemporaryDirectory() as scratch:
        for name in FILES:
            if model.has(name):
                shutil.copyfile(folder / name, Path(scratch, name))
        Path(scratch, TOKENIZER).write_bytes(json_bytes(_definition_from_older_files(model)))
        try:
            return Tokenizer.from_model(Path(scratch))
        except InputError as error:
            cause = error.cause.replace(str(Path(scratch, TOKENIZER)), f"{folder / _VOCABULARY}, with its {_MERGES},")
            raise InputError(cause.replace(scratch, str(folder)), error.next_step) from None


def _definition_from_older_files(model: Pretrained) -> dict[str, Any]:
    """The tokenizer.json of the same byte-level BPE."""
    vocabulary = model.settings(_VOCABULARY)
    added = {token: number for token, number in vocabulary.items() if _NAMED_TOKEN.fullmatch(token)}
    added |= model.settings(ADDED_TOKENS)
    merges = []
    for line in read_text(model.file(_MERGES)).split("\n"):
        if line and not line.startswith("#version"):
            merges.append(line.split(" "))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token, **flags} for token, number in added.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        # The library would number the added tokens in the order of their list, unless the vocabulary has them too.
        "model": {"type": "BPE", "vocab": vocabulary | added, "merges": merges},
    }


def read_special_tokens(model: Pretrained, config: WhisperConfig, added: Mapping[str, int]) -> SpecialTokens:
    generation, file = read_generation(model)
    refuse = functools.partial(refusal, model.name, file)
    ids = {}
    for token, number in added.items():
        match = _NAMED_TOKEN.fullmatch(token)
        if match:
            ids[match[1]] = number
    for needed in ("endoftext", "startoftranscript", "transcribe", "notimestamps"):
        if ids.get(needed, config.vocab_size) >= config.vocab_size - 1:
            raise InputError(
                f"the tokenizer of {model.name} has no <|{needed}|> among the model's tokens.", "fetch both again"
            )
    _check_against_tokenizer(generation, ids, refuse)
    languages = _languages(generation, ids, config, refuse)
    if generation.language is None and generation.task is None:
        language, task = _forced_prompt(generation, ids, languages, refuse)
    else:
        language = _named_language(generation, languages, refuse)
        task = generation.task or "transcribe"
    translate = None
    if task == "translate":
        if not languages or "translate" not in ids:
            raise refuse("task", "asks for a translation, and the model has no token for that")
        translate = ids["translate"]
    return SpecialTokens(
        start=ids["startoftranscript"],
        end=ids["endoftext"],
        transcribe=ids["transcribe"],
        no_speech=ids["notimestamps"] - 1,
        first_time=ids["notimestamps"] + 1,
        latest_start=generation.max_initial_timestamp_index,
        languages=languages,
        suppressed=_suppressed_text(generation, ids, config, refuse),
        language=language,
        translate=translate,
    )


def _check_against_tokenizer(generation: GenerationSettings, ids: Mapping[str, int], refuse: _Refuse) -> None:
    """The library takes these tokens from the settings. If the tokenizer has others, one is another model's."""
    stated = [
        ("decoder_start_token_id", generation.decoder_start_token_id, "startoftranscript"),
        ("eos_token_id", generation.eos_token_id, "endoftext"),
        ("no_timestamps_token_id", generation.no_timestamps_token_id, "notimestamps"),
    ]
    for task, number in (generation.task_to_id or {}).items():
        stated.append(("task_to_id", number, task))
    for key, value, name in stated:
        if value not in (None, ids.get(name), [ids.get(name)]):
            raise refuse(key, f"has {value}, and the tokenizer's <|{name}|> is {ids.get(name, 'missing')}")


def _languages(
    generation: GenerationSettings, ids: Mapping[str, int], config: WhisperConfig, refuse: _Refuse
) -> dict[str, int]:
    if generation.lang_to_id:
        if max(generation.lang_to_id.values()) >= config.vocab_size:
            raise refuse("lang_to_id", "has a token that the model lacks")
        return {_bare(token): number for token, number in generation.lang_to_id.items()}
    is_multilingual = generation.is_multilingual
    if is_multilingual is None:
        is_multilingual = config.vocab_size >= _LEAST_MULTILINGUAL_VOCABULARY
    if not is_multilingual:
        return {}
    return {code: number for code, number in ids.items() if len(code) <= 3}


def _named_language(generation: GenerationSettings, languages: Mapping[str, int], refuse: _Refuse) -> str | None:
    if generation.language is None:
        return None
    name = generation.language
    if not isinstance(name, str):
        name = name[0]
    code = CODES.get(name.lower(), _bare(name))
    if code not in (languages or [ENGLISH]):
        raise refuse("language", f"is {name!r:.40}, for which the model has no token")
    return code


def _forced_prompt(
    generation: GenerationSettings, ids: Mapping[str, int], languages: Mapping[str, int], refuse: _Refuse
) -> tuple[str | None, str]:
    """The language and the task, from the older way to give them: as tokens at fixed positions."""
    codes = {number: code for code, number in languages.items()}
    tasks = {ids[name]: name for name in ("transcribe", "translate") if name in ids}
    language = None
    task = "transcribe"
    for expected, (position, token) in enumerate(generation.forced_decoder_ids or (), start=1):
        if position != expected:
            raise refuse("forced_decoder_ids", f"has no token for position {expected}")
        if token is None or token == ids["notimestamps"]:  # Inlay always asks for times.
            continue
        if position == 1 and token in codes:
            language = codes[token]
        elif position <= 2 and token in tasks and languages:
            task = tasks[token]
        else:
            raise refuse("forced_decoder_ids", f"has {token} at position {position}, where Inlay cannot follow it")
    return language, task


def _suppressed_text(
    generation: GenerationSettings, ids: Mapping[str, int], config: WhisperConfig, refuse: _Refuse
) -> tuple[int, ...]:
    """The grammar of a transcript already keeps out the special tokens, and all but times at its start."""
    times = range(ids["notimestamps"] + 1, config.vocab_size)
    suppressed = generation.suppress_tokens or []
    if any(token in times for token in generation.begin_suppress_tokens or ()):
        raise refuse("begin_suppress_tokens", "forbids a time, with which every transcript begins")
    if any(token in times or token == ids["endoftext"] for token in suppressed):
        raise refuse("suppress_tokens", "forbids a time or the end of the text, which every transcript needs")
    return tuple(token for token in suppressed if 0 <= token < ids["endoftext"])


def _bare(token: str) -> str:
    return token.lower().removeprefix("<|").removesuffix("|>")
