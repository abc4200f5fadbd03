"""The tokenizer and chat template of a model that writes text, from the model's folder or from a bundle."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from tokenizers.decoders import DecodeStream

from inlay.errors import InputError
from inlay.files import json_bytes, read_text
from inlay.models.chat import THINKING, ChatTemplate, Messages
from inlay.models.tokenizer.files import (
    OLDER_TEMPLATE,
    SETTINGS,
    SPECIAL_TOKENS,
    TEMPLATE,
    TEMPLATE_FOR_TOOLS,
    TOKENIZER,
    optional_json,
)
from inlay.models.tokenizer.library import bare_tokens, parse_tokenizer
from inlay.models.tokenizer.markers import MarkerGuard
from inlay.models.tokenizer.settings import older_special_tokens
from inlay.models.tokenizer.settled import settle_tokenizer

_TWO_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Tokenizer:
    """Open one with `from_model` or `from_bundle`.

    Text that has a token at `vocab_size` or beyond is refused, as the model has no embedding for it.
    """

    def __init__(self, folder: Path, definition: str, settings: dict[str, Any], vocab_size: int | None) -> None:
        self.definition = definition
        self._settings = settings
        self._vocab_size = vocab_size
        self._named_tokens = _named_tokens(settings)
        self._library = parse_tokenizer(definition, folder / TOKENIZER)
        self._added = self._library.get_added_tokens_decoder()
        self._special_ids = frozenset(number for number, token in self._added.items() if token.special)

        self.template: ChatTemplate | None = None
        source = _template_source(folder, settings)
        if source:
            self.template = ChatTemplate(source, self._named_tokens)
            if (folder / TEMPLATE_FOR_TOOLS).is_file():
                self._settings["chat_template"] = [
                    {"name": "default", "template": source},
                    {"name": "tool_use", "template": read_text(folder / TEMPLATE_FOR_TOOLS)},
                ]
        self.template_for_tools = self.template
        source_for_tools = _named_template(self._settings.get("chat_template"), "tool_use")
        if source_for_tools:
            self.template_for_tools = ChatTemplate(source_for_tools, self._named_tokens)

    @classmethod
    def from_model(cls, folder: Path, vocab_size: int | None = None) -> Self:
        """Settle the files of a model or of an adapter into one tokenizer, as `transformers` does it."""
        _require_tokenizer(folder)
        settled = settle_tokenizer(folder, optional_json(folder / "config.json"))
        if settled.cleans_up_spaces:
            raise InputError(
                f'{folder / SETTINGS} has "clean_up_tokenization_spaces", and Inlay does not rewrite decoded text.',
                "set it to false in a copy of the model",
            )
        # The class's own defaults are written out, as a bundle is read with no class.
        stated = optional_json(folder / SETTINGS)
        settings = stated | older_special_tokens(folder, stated) | settled.named_tokens
        return cls(folder, settled.definition, settings, vocab_size)

    @classmethod
    def from_bundle(cls, folder: Path, vocab_size: int | None = None) -> Self:
        """Take the files as they stand, as a bundle's were settled when it was built."""
        _require_tokenizer(folder)
        settings = optional_json(folder / SPECIAL_TOKENS) | optional_json(folder / SETTINGS)
        return cls(folder, read_text(folder / TOKENIZER), settings, vocab_size)

    def files(self) -> dict[str, bytes]:
        """What another folder needs to hold this tokenizer, in the plain UTF-8 that every runtime reads."""
        files = {TOKENIZER: self.definition.encode(), SETTINGS: json_bytes(self._settings)}
        if self.template:
            files[TEMPLATE] = self.template.source.encode()
        return files

    @property
    def highest_id(self) -> int:
        return max(self.highest_ordinary_id, *self._added, 0)

    @property
    def highest_ordinary_id(self) -> int:
        ordinary_ids = set(self._library.get_vocab().values()) - self._added.keys()
        return int(max(ordinary_ids, default=0))

    @property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added.items()}

    @property
    def spare_tokens(self) -> list[str]:
        """The added tokens that the model has no embedding for."""
        if not self._vocab_size:
            return []
        return [token.content for number, token in self._added.items() if number >= self._vocab_size]

    @property
    def end_token(self) -> int | None:
        return self.id_of(self._named_tokens.get("eos_token", ""))

    def id_of(self, token: str) -> int | None:
        return self._library.token_to_id(token)

    @property
    def opening(self) -> list[int]:
        """The tokens that go before any plain text, such as a beginning-of-sequence mark."""
        bare = self.encode("a")
        if not bare:
            return []
        framed = self._library.encode("a", add_special_tokens=True).ids
        return list(framed[: framed.index(bare[0])])

    def encode(self, text: str) -> list[int]:
        tokens = bare_tokens(self._library, text)
        highest = max(tokens, default=0)
        if self._vocab_size and highest >= self._vocab_size:
            token = self._library.id_to_token(highest)
            raise InputError(
                f'the text has the token "{token}", and the model has no embedding for it.', "leave it out"
            )
        return tokens

    def encode_chat(self, messages: Messages, *, open_answer: bool, now: datetime | None = None) -> list[int]:
        rendered = self.render(self.guard.tagged(messages), open_answer=open_answer, now=now)
        return self.encode_guarded(rendered)

    def render(self, messages: Messages, *, open_answer: bool, now: datetime | None = None, **variables: Any) -> str:
        """Put the messages through the chat template. A base model has none, and reads them as plain text."""
        template = self.template
        if variables.get("tools"):
            template = self.template_for_tools
        if template is None:
            return "\n\n".join(message["content"] for message in messages)
        return template.render(messages, open_answer=open_answer, now=now, variables=variables)

    @functools.cached_property
    def _markers(self) -> dict[int, str]:
        """The special tokens, and any other added token that the template puts between turns."""
        turns = ""
        with contextlib.suppress(InputError):
            turns = self.render(_TWO_TURNS, open_answer=True)
        markers = {}
        for number, token in self._added.items():
            text = token.content
            if not text.strip() or text in THINKING:
                continue
            if token.special or text in turns:
                markers[number] = text
        return markers

    @functools.cached_property
    def guard(self) -> MarkerGuard:
        sources = ""
        for template in (self.template, self.template_for_tools):
            if template:
                sources += template.source
        return MarkerGuard(list(self._markers.values()), sources)

    def encode_guarded(self, rendered: str) -> list[int]:
        """Tokenize what `render` made of messages that the `guard` had tagged."""
        pieces, template_markers = self.guard.pieces(rendered)
        tokens = self.encode(pieces[0])
        line_break = self.encode("\n")
        for piece in pieces[1:]:
            # Some tokenizers put a space before a text, and this piece is the middle of one.
            with_line_break = self.encode(f"\n{piece}")
            if with_line_break[: len(line_break)] == line_break:
                tokens += with_line_break[len(line_break) :]
            else:
                tokens += self.encode(piece)

        unknown = self.id_of(self._named_tokens.get("unk_token", ""))
        markers = sum(token in self._markers and token != unknown for token in tokens)
        if markers > template_markers:
            raise InputError("the text has characters that this tokenizer can only read as a marker.", "remove them")
        if self.template is None:
            return self.opening + tokens
        return tokens

    def stream(self, tokens: Iterable[int], after: Sequence[int] = (), shown: Collection[str] = ()) -> Iterator[str]:
        """Give text as its tokens arrive, without special tokens other than those `shown`.

        A character that spans tokens waits until it is whole.
        """
        shown_ids = {self.id_of(token) for token in shown}
        hidden_ids = self._special_ids - shown_ids
        # A token decodes differently at the very start of a text. Any word before it will prevent that.
        word = self.encode("a")
        context = []
        if after and after[-1] not in self._special_ids:
            context = word
        decoder = DecodeStream(context)
        pending: list[int] = []
        for token in tokens:
            if token in hidden_ids:
                continue
            pending.append(token)
            try:
                piece = decoder.step(self._library, token)
            except Exception:  # Stray bytes can spoil the character before them. The library raises no narrower type.
                piece = self._decode_after(context, pending)
                decoder = DecodeStream(word)
            if piece:
                yield piece
                pending = []
                context = word
        rest = self._decode_after(context, pending)
        if rest:
            yield rest

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return self._library.decode(list(tokens), skip_special_tokens=not with_special)

    def _decode_after(self, context: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add to that of `context`."""
        whole = self.decode(context + tokens, with_special=True)
        before = self.decode(context, with_special=True)
        return whole[len(before) :]


def _require_tokenizer(folder: Path) -> None:
    if not (folder / TOKENIZER).is_file():
        raise InputError(
            f"{folder} has no {TOKENIZER}.",
            "copy it from the model's repository; `AutoTokenizer.save_pretrained` writes one from older files",
        )


def _named_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """The text of each token that has a name such as "bos_token"."""
    tokens = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = value.get("content")
        if key.endswith("_token") and isinstance(value, str):
            tokens[key] = value
    return tokens


def _named_template(templates: object, name: str) -> str | None:
    """A model with several templates lists them, each with a name."""
    if not isinstance(templates, list):
        return None
    for entry in templates:
        if isinstance(entry, dict) and entry.get("name") == name:
            source = entry.get("template")
            if isinstance(source, str):
                return source
    return None


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE)
    source = settings.get("chat_template") or optional_json(folder / OLDER_TEMPLATE).get("chat_template")
    source = _named_template(source, "default") or source
    if source is not None and not isinstance(source, str):
        raise InputError(f'"chat_template" in {folder / SETTINGS} has no default text.', f"put one in {TEMPLATE}")
    return source
