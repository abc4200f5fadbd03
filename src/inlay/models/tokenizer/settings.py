"""A tokenizer's settings, as `transformers` gathers them from its files. A key that is not listed here is refused."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.models.tokenizer.files import SETTINGS, SPECIAL_TOKENS, optional_json

# The library adds them to the vocabulary in this order.
STANDARD_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

_HARMLESS = {
    # These say how and from where the tokenizer was loaded before it was saved.
    *("_commit_hash", "_from_auto", "backend", "cache_dir", "device_map", "fast", "force_download", "from_slow"),
    *("is_fast", "is_local", "local_files_only", "name_or_path", "processor_class", "revision", "subfolder"),
    *("torch_dtype", "dtype", "trust_remote_code", "unsloth_fixed", "use_fast", "verbose", "vocab_size"),
    *("full_tokenizer_file", "merges_file", "normalizer_file", "special_tokens_map_file", "tokenizer_file"),
    *("vocab_file", "files_loaded", "model_type"),
    # These are arguments of an earlier call, which the library saves and never reads again.
    *("max_length", "pad_to_multiple_of", "pad_token_type_id", "padding", "return_attention_mask", "return_tensors"),
    *("return_token_type_ids", "stride", "truncation", "truncation_strategy"),
    # One text needs no padding, and Inlay's own lies under the mask.
    "padding_side",
    # Only the tokenizers that were written in Python read these. Beside a tokenizer.json the library ignores them.
    *("add_bos_token", "add_eos_token", "do_basic_tokenize", "do_lowercase", "errors", "never_split", "remove_space"),
    *("sp_model_kwargs", "spaces_between_special_tokens", "use_default_system_prompt", "vocab_type"),
    # These are about a token's place in the text, and not about its id.
    "trim_offsets",
    # `Tokenizer` reads the template, always keeps users' text from becoming a marker, and parses answers itself.
    *("chat_template", "chat_control_tokens", "sanitize_control_tokens", "response_schema", "response_template"),
    "tool_parser_type",
    # Whisper's prompt comes from its generation config, as it does in the library's `generate`.
    *("language", "task", "predict_timestamps"),
}


class AddedToken(BaseModel):
    """A token that is found in the text before the rest is split."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # Left out, it is true of any token that is not special.
    special: bool = False
    saved_type: Literal["AddedToken"] = Field(default="AddedToken", alias="__type", exclude=True)

    def entry(self) -> dict[str, Any]:
        """The token as tokenizer.json lists it, but for its id."""
        entry = self.model_dump()
        if self.normalized is None:
            entry["normalized"] = not self.special
        return entry


Token = str | AddedToken


class TokenizerSettings(BaseModel):
    """Where classes differ in a default, it is None here. A class ignores the settings of the others."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    tokenizer_class: str | None = None
    # Every key such as "bos_token" is gathered here.
    named_tokens: dict[str, Token | None] = {}
    extra_special_tokens: list[Token] | None = None
    additional_special_tokens: list[Token] | None = None  # They count only without `extra_special_tokens`.
    added_tokens_decoder: dict[int, AddedToken] | None = None

    model_max_length: float | None = None
    model_input_names: list[str] | None = None
    truncation_side: Literal["left", "right"] | None = None
    clean_up_tokenization_spaces: bool | None = None

    add_prefix_space: bool | None = None
    do_lower_case: bool | None = None
    extra_ids: int = Field(default=100, ge=0, le=100_000)
    fix_mistral_regex: bool | None = None
    keep_accents: bool | None = None
    legacy: bool | None = None
    split_by_punct: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    unk_id: int = 1


def older_special_tokens(folder: Path, stated: dict[str, Any]) -> dict[str, Any]:
    """The keys of special_tokens_map.json, if the library lays them over those `stated` in tokenizer_config.json."""
    if "added_tokens_decoder" in stated:
        return {}
    return optional_json(folder / SPECIAL_TOKENS)


def read_settings(folder: Path) -> TokenizerSettings:
    gathered = optional_json(folder / SETTINGS)
    if "additional_special_tokens" in gathered and not gathered.get("extra_special_tokens"):
        gathered["extra_special_tokens"] = gathered.pop("additional_special_tokens")
    gathered |= older_special_tokens(folder, gathered)

    fields: dict[str, Any] = {}
    named: dict[str, Any] = {}
    for key, value in gathered.items():
        if key in _HARMLESS or _is_turned_off(key, value):
            continue
        if key.endswith("_token"):
            named[key] = value
        else:
            fields[key] = value

    fields.setdefault("model_max_length", fields.pop("max_len", None))
    for key in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(fields.get(key), dict):
            named |= fields.pop(key)
    try:
        return TokenizerSettings.model_validate(fields | {"named_tokens": named})
    except ValidationError as error:
        raise InputError(
            f"in the tokenizer's settings of {folder}, {describe_invalid(error)}.",
            f"if the model's tokens do not depend on it, remove it from {SETTINGS} in a copy of the model",
        ) from None


def _is_turned_off(key: str, value: Any) -> bool:
    """Whether this is a setting that Inlay does not follow, with a value that turns it off."""
    if key == "auto_map" and isinstance(value, dict):
        return not value.get("AutoTokenizer")
    switches = (
        "auto_map",
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        "init_inputs",
        "split_special_tokens",
    )
    return key in switches and not value


def content_of(token: Token) -> str:
    if isinstance(token, str):
        return token
    return token.content
