"""Settle a model's tokenizer files into one tokenizer.json, which gives the ids that `transformers` gives."""

import functools
import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.files import read_text
from inlay.models.tokenizer.classes import AS_IT_STANDS, CLASSES, GPT2, LLAMA, Ingredients, PipelineStep, TokenizerClass
from inlay.models.tokenizer.files import ADDED_TOKENS, SETTINGS, TOKENIZER, optional_json
from inlay.models.tokenizer.library import parse_tokenizer
from inlay.models.tokenizer.settings import (
    STANDARD_TOKENS,
    AddedToken,
    Token,
    TokenizerSettings,
    content_of,
    read_settings,
)

_MISTRAL_TYPES = ("mistral", "mistral3", "voxtral", "ministral", "pixtral")
_USE_THE_FILE = f'if its {TOKENIZER} is right as it stands, set "tokenizer_class" to "TokenizersBackend" in {SETTINGS}'


@dataclass(frozen=True)
class SettledTokenizer:
    """`definition` is the text of a tokenizer.json, and the rest is what such a file cannot say."""

    definition: str
    # The keys are names such as "bos_token".
    named_tokens: dict[str, str]
    cuts_from_the_left: bool
    # Without type ids, both texts of a pair have the first type.
    gives_type_ids: bool
    # The library then takes the spaces before punctuation out of decoded text.
    cleans_up_spaces: bool


@functools.cache
def class_choices() -> tuple[dict[str, str], list[str]]:
    """The class of each model type that has one, and the types for which it overrules the model's files."""
    text = resources.files(__package__).joinpath("classes.toml").read_text(encoding="utf-8")
    table = tomllib.loads(text)
    classes = {}
    for name, model_types in table["model_types"].items():
        for model_type in model_types:
            classes[model_type] = name
    return classes, table["overruled"]


def settle_tokenizer(folder: Path, model_config: Mapping[str, Any]) -> SettledTokenizer:
    settings = read_settings(folder)
    text = read_text(folder / TOKENIZER)
    parse_tokenizer(text, folder / TOKENIZER)  # What follows can then rely on the file's form.
    file = json.loads(text)
    kind = _class_of(folder, file, settings, model_config)

    named = _named_tokens(kind, settings, file)
    names = {name: content_of(token) for name, token in named.items()}
    ids = _vocabulary(file)
    added = _added_tokens(folder, file, kind, settings, named)
    entries = _numbered(added, ids)
    settled = file | {"added_tokens": entries, "truncation": None, "padding": None}
    if kind.parts:
        settled |= kind.parts(Ingredients(file, settings, names, ids))

    truncation = file.get("truncation") or {}
    side = settings.truncation_side or truncation.get("direction", "right")
    gives_type_ids = kind.gives_type_ids
    if settings.model_input_names is not None:
        gives_type_ids = "token_type_ids" in settings.model_input_names
    return SettledTokenizer(
        json.dumps(settled, ensure_ascii=False),
        names,
        cuts_from_the_left=side.lower() == "left",
        gives_type_ids=gives_type_ids,
        cleans_up_spaces=bool(settings.clean_up_tokenization_spaces) and "BPE" not in _model_of(file),
    )


def _class_of(
    folder: Path, file: PipelineStep, settings: TokenizerSettings, model_config: Mapping[str, Any]
) -> TokenizerClass:
    classes, overruled = class_choices()
    model_type = str(model_config.get("model_type"))
    if settings.fix_mistral_regex and model_type in _MISTRAL_TYPES and r"\p{Lu}" not in str(file.get("pre_tokenizer")):
        raise InputError(
            f'{folder / SETTINGS} has "fix_mistral_regex", and its {TOKENIZER} does not have that fix.',
            "load the tokenizer with `transformers`, and save it again",
        )
    name = str(settings.tokenizer_class or model_config.get("tokenizer_class") or "").removesuffix("Fast")
    if not name or model_type in overruled or classes.get(model_type) == "TokenizersBackend":
        name = classes.get(model_type, "TokenizersBackend")
    if name not in CLASSES:
        raise InputError(f'the "tokenizer_class" of {folder} is {name}, which Inlay does not know.', _USE_THE_FILE)

    kind = CLASSES[name]
    model = _model_of(file)
    if kind is LLAMA and model == "byte-level BPE":  # The library makes this exception too.
        return AS_IT_STANDS
    if kind.model not in (None, model):
        raise InputError(
            f'the "tokenizer_class" of {folder} is {name}, for {kind.model}, and its {TOKENIZER} holds {model}.',
            _USE_THE_FILE,
        )
    if kind is GPT2 and len(file["pre_tokenizer"].get("pretokenizers", ())) > 1:
        # Many models name this class for any byte-level vocabulary, and were trained with a split of their own.
        return replace(GPT2, parts=None)
    return kind


def _model_of(file: PipelineStep) -> str:
    """The tokenizer's algorithm. It is told by the model's form, as older files do not name its type."""
    model = file["model"]
    if "merges" in model:
        if '"ByteLevel"' in json.dumps(file.get("pre_tokenizer")):
            return "byte-level BPE"
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return str(model.get("type", "WordPiece"))


def _vocabulary(file: PipelineStep) -> dict[str, int]:
    vocabulary = file["model"]["vocab"]
    if isinstance(vocabulary, list):
        return {piece: number for number, (piece, _) in enumerate(vocabulary)}
    return dict(vocabulary)


def _named_tokens(kind: TokenizerClass, settings: TokenizerSettings, file: PipelineStep) -> dict[str, Token]:
    given: dict[str, Token | None] = dict.fromkeys(STANDARD_TOKENS)
    if file.get("padding"):
        given["pad_token"] = file["padding"]["pad_token"]
    given |= kind.named_tokens
    for name, token in settings.named_tokens.items():
        default = given.get(name)
        if isinstance(token, str) and isinstance(default, AddedToken):  # The class gives its flags to any text.
            given[name] = default.model_copy(update={"content": token})
        else:
            given[name] = token
    named = {}
    for name, token in given.items():
        if token is not None and content_of(token):
            named[name] = token
    return named


def _added_tokens(
    folder: Path, file: PipelineStep, kind: TokenizerClass, settings: TokenizerSettings, named: Mapping[str, Token]
) -> list[AddedToken]:
    """The tokens in the order in which the library adds them, which settles the ids that the vocabulary lacks."""
    extra = settings.extra_special_tokens
    if extra is None:
        extra = kind.additional_tokens(settings)
    special = [*named.values(), *extra]
    named_texts = {content_of(token) for token in named.values()}

    in_file = {}
    for entry in file.get("added_tokens") or ():
        fields = {key: value for key, value in entry.items() if key in AddedToken.model_fields}
        in_file[entry["id"]] = AddedToken(**fields)
    listed = settings.added_tokens_decoder
    if listed is None:
        special_texts = {content_of(token) for token in special}
        listed = _older_added_tokens(folder, special_texts) | in_file

    added: dict[str, AddedToken] = {}
    if kind.parts is None:
        added = {token.content: token for token in in_file.values()}
    for _, token in sorted(listed.items()):
        if token.content in added and added[token.content].entry() == token.entry():
            continue
        if token.content in named_texts:
            token = _as_special(token)
        added[token.content] = token
    for given in special:
        text = content_of(given)
        if kind.resets_special_tokens:
            added[text] = _as_special(text)
        elif text not in added:
            added[text] = _as_special(given)
    return [token for token in added.values() if token.content]


def _older_added_tokens(folder: Path, special: set[str]) -> dict[int, AddedToken]:
    tokens = {}
    for text, number in optional_json(folder / ADDED_TOKENS).items():
        if not isinstance(number, int):
            raise InputError(f'"{text}" in {folder / ADDED_TOKENS} has no id.', "correct it, or fetch the file again")
        tokens[number] = AddedToken(content=text, special=text in special)
    return tokens


def _as_special(token: Token) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(content=token, special=True)
    return token.model_copy(update={"special": True})


def _numbered(added: list[AddedToken], ids: dict[str, int]) -> list[PipelineStep]:
    """The entries of tokenizer.json. `ids` has the vocabulary, and gains the tokens that it lacks."""
    next_id = max(ids.values(), default=-1) + 1
    entries = []
    for token in added:
        if token.content not in ids:
            ids[token.content] = next_id
            next_id += 1
        entries.append({"id": ids[token.content], **token.entry()})
    return sorted(entries, key=lambda entry: entry["id"])
