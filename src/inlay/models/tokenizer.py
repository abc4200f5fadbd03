"""A model's tokenizer and chat template, from its folder or from a bundle."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from inlay.errors import InputError
from inlay.files import json_bytes, read_json_object, read_text
from inlay.models.chat import ChatTemplate, Messages

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = "special_tokens_map.json"
_OLDER_TEMPLATE = "chat_template.json"
FILES = (TOKENIZER, SETTINGS, TEMPLATE, _SPECIAL_TOKENS, _OLDER_TEMPLATE)

_UNFINISHED_CHARACTER = "\ufffd"


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (folder / TOKENIZER).is_file():
            raise InputError(
                f"{folder} has no {TOKENIZER}.",
                "copy it from the model's repository; `AutoTokenizer.save_pretrained` writes one from older files",
            )
        self._definition = read_text(folder / TOKENIZER)
        self._codec = load_codec(self._definition, folder / TOKENIZER)
        self._settings = _optional_json(folder / _SPECIAL_TOKENS) | _optional_json(folder / SETTINGS)
        self._special = {
            key: text
            for key, value in self._settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        source = _template_source(folder, self._settings)
        self.template = ChatTemplate(source, self._special) if source else None

    def files(self) -> dict[str, bytes]:
        """What another folder needs to hold this tokenizer, in the plain UTF-8 that every runtime reads."""
        files = {TOKENIZER: self._definition.encode(), SETTINGS: json_bytes(self._settings)}
        if self.template:
            files[TEMPLATE] = self.template.source.encode()
        return files

    @property
    def highest_id(self) -> int:
        return int(max(self._codec.get_vocab().values(), default=0))

    @property
    def end_token(self) -> int | None:
        token: int | None = self._codec.token_to_id(self._special.get("eos_token", ""))
        return token

    @property
    def opening(self) -> list[int]:
        """The tokens that go before any plain text, such as a beginning-of-sequence mark."""
        bare = self.encode("a")
        marked = self._codec.encode("a", add_special_tokens=True).ids
        return list(marked[: marked.index(bare[0])]) if bare else []

    def encode(self, text: str) -> list[int]:
        return bare_tokens(self._codec, text)

    def encode_chat(self, messages: Messages, *, open_answer: bool, now: datetime | None = None) -> list[int]:
        """Through the chat template. A base model has none, and reads the messages as plain text."""
        if self.template:
            return self.encode(self.template.render(messages, open_answer=open_answer, now=now))
        return self.opening + self.encode("\n\n".join(message["content"] for message in messages))

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Text as its tokens arrive. A character that spans tokens waits until it is whole."""
        # A token decodes differently at the very start, so the last tokens shown stay as context.
        shown = list(after[-1:]) if self.decode(after[-1:]).isascii() else []
        pending = []
        piece = ""
        for token in tokens:
            pending.append(token)
            piece = self.decode(shown + pending)[len(self.decode(shown)) :]
            if piece and not piece.endswith(_UNFINISHED_CHARACTER):
                yield piece
                shown = pending
                pending = []
                piece = ""
        if piece:
            yield piece

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._codec.decode(list(tokens), skip_special_tokens=True))


def load_codec(definition: str, path: Path | str) -> Any:
    """Load the tokenizer with either generation of its library, as `transformers` often pins the older one."""
    try:
        loaded: Any = tokenizers.Tokenizer.from_str(definition)
        if hasattr(loaded, "compile"):
            loaded.padding = loaded.truncation = None
            return loaded.compile()
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{path} is not a tokenizer that can be read: {error}.", "fetch the file again") from None
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def bare_tokens(codec: Any, text: str) -> list[int]:
    """The text's tokens, with no special ones around them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text holds bytes that are not valid Unicode.", "give it as UTF-8") from None
    return list(codec.encode(text, add_special_tokens=False).ids)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE)
    source = settings.get("chat_template") or _optional_json(folder / _OLDER_TEMPLATE).get("chat_template")
    if isinstance(source, list):
        named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
        source = next(named, {}).get("template", source)
    if source is not None and not isinstance(source, str):
        raise InputError(f'"chat_template" in {folder / SETTINGS} has no default text.', f"put one in {TEMPLATE}")
    return source
