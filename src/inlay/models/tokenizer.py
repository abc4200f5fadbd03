"""A model's tokenizer and chat template, from its folder or from a bundle."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from inlay.errors import InputError
from inlay.files import json_bytes, read_text
from inlay.models.chat import THINKING, ChatTemplate, Messages
from inlay.models.codec import added_tokens_of, bare_tokens, load_codec, stream_decoder
from inlay.models.markers import MarkerGuard
from inlay.models.settled_tokenizer import TOKENIZER, settle_tokenizer
from inlay.models.tokenizer_settings import ADDED_TOKENS, SETTINGS, SPECIAL_TOKENS, older_special_tokens, optional_json

__all__ = ["FILES", "SETTINGS", "TEMPLATE", "TOKENIZER", "Tokenizer"]

TEMPLATE = "chat_template.jinja"
_OLDER_TEMPLATE = "chat_template.json"
_TEMPLATE_FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
FILES = (TOKENIZER, SETTINGS, TEMPLATE, SPECIAL_TOKENS, ADDED_TOKENS, _OLDER_TEMPLATE, _TEMPLATE_FOR_TOOLS)

_MODEL_CONFIG = "config.json"
_TWO_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int | None = None, *, settles: bool = False) -> None:
        """Text that has a token at `vocab_size` or beyond is refused, as the model has no embedding for it.

        A bundle's tokenizer is settled already. A model's is settled here, as `transformers` does it. Its folder is
        known by its config.json, and `settles` says so of one that may have none, such as an adapter's.
        """
        if not (folder / TOKENIZER).is_file():
            raise InputError(
                f"{folder} has no {TOKENIZER}.",
                "copy it from the model's repository; `AutoTokenizer.save_pretrained` writes one from older files",
            )
        self._vocab_size = vocab_size
        if settles or (folder / _MODEL_CONFIG).is_file():
            self._settle(folder, optional_json(folder / _MODEL_CONFIG))
        else:
            self._settings = optional_json(folder / SPECIAL_TOKENS) | optional_json(folder / SETTINGS)
            self.definition = read_text(folder / TOKENIZER)
        self._special = {
            key: text
            for key, value in self._settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self._codec = load_codec(self.definition, folder / TOKENIZER)
        self._added = added_tokens_of(self._codec)
        self._special_ids = frozenset(number for number, token in self._added.items() if token.special)
        source = _template_source(folder, self._settings)
        self.template = ChatTemplate(source, self._special) if source else None
        if source and (folder / _TEMPLATE_FOR_TOOLS).is_file():
            self._settings["chat_template"] = [
                {"name": "default", "template": source},
                {"name": "tool_use", "template": read_text(folder / _TEMPLATE_FOR_TOOLS)},
            ]
        for_tools = _named_template(self._settings.get("chat_template"), "tool_use")
        self.template_for_tools = ChatTemplate(for_tools, self._special) if for_tools else self.template

    def _settle(self, folder: Path, model_config: Mapping[str, Any]) -> None:
        settled = settle_tokenizer(folder, model_config)
        if settled.cleans_up_spaces:
            raise InputError(
                f'{folder / SETTINGS} has "clean_up_tokenization_spaces", and Inlay does not rewrite decoded text.',
                "set it to false in a copy of the model",
            )
        self.definition = settled.definition
        # The class's own defaults are written out, as a bundle is read with no class.
        own = optional_json(folder / SETTINGS)
        self._settings = own | older_special_tokens(folder, own) | settled.named_tokens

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
        return int(max(set(self._codec.get_vocab().values()) - self._added.keys(), default=0))

    @property
    def added_tokens(self) -> dict[str, int]:
        return {token.content: number for number, token in self._added.items()}

    @property
    def spare_tokens(self) -> list[str]:
        """The added ones that the model has no embedding for."""
        return [token.content for number, token in self._added.items() if number >= (self._vocab_size or number + 1)]

    @property
    def end_token(self) -> int | None:
        return self.id_of(self._special.get("eos_token", ""))

    def id_of(self, token: str) -> int | None:
        number: int | None = self._codec.token_to_id(token)
        return number

    @property
    def opening(self) -> list[int]:
        """The tokens that go before any plain text, such as a beginning-of-sequence mark."""
        bare = self.encode("a")
        marked = self._codec.encode("a", add_special_tokens=True).ids
        return list(marked[: marked.index(bare[0])]) if bare else []

    def encode(self, text: str) -> list[int]:
        tokens = bare_tokens(self._codec, text)
        if self._vocab_size and (highest := max(tokens, default=0)) >= self._vocab_size:
            raise InputError(
                f'the text has the token "{self._codec.id_to_token(highest)}", and the model has no embedding for it.',
                "leave it out",
            )
        return tokens

    def encode_chat(self, messages: Messages, *, open_answer: bool, now: datetime | None = None) -> list[int]:
        return self.encode_guarded(self.render(self.guard.tagged(messages), open_answer=open_answer, now=now))

    def render(self, messages: Messages, *, open_answer: bool, now: datetime | None = None, **variables: Any) -> str:
        """Through the chat template. A base model has none, and reads the messages as plain text."""
        if template := self.template_for_tools if variables.get("tools") else self.template:
            return template.render(messages, open_answer=open_answer, now=now, variables=variables)
        return "\n\n".join(message["content"] for message in messages)

    @functools.cached_property
    def _markers(self) -> dict[int, str]:
        """The special tokens, and any other added token that the template puts between turns."""
        turns = ""
        with contextlib.suppress(InputError):
            turns = self.render(_TWO_TURNS, open_answer=True)
        return {
            number: text
            for number, token in self._added.items()
            if (text := token.content).strip() and text not in THINKING and (token.special or text in turns)
        }

    @functools.cached_property
    def guard(self) -> MarkerGuard:
        sources = (template.source for template in (self.template, self.template_for_tools) if template)
        return MarkerGuard(list(self._markers.values()), "".join(sources))

    def encode_guarded(self, rendered: str) -> list[int]:
        """What `render` made of messages that the `guard` had tagged."""
        (first, *others), markers = self.guard.pieces(rendered)
        tokens = self.encode(first)
        line_break = self.encode("\n")
        for piece in others:  # Some tokenizers put a space before a text, and these are the middle of one.
            after = self.encode(f"\n{piece}")
            tokens += after[len(line_break) :] if after[: len(line_break)] == line_break else self.encode(piece)
        unknown = self.id_of(self._special.get("unk_token", ""))
        if sum(token in self._markers and token != unknown for token in tokens) > markers:
            raise InputError("the text has characters that this tokenizer can only read as a marker.", "remove them")
        return tokens if self.template else self.opening + tokens

    def stream(self, tokens: Iterable[int], after: Sequence[int] = (), shown: Collection[str] = ()) -> Iterator[str]:
        """Text as its tokens arrive, without special tokens other than those `shown`. A character that spans tokens
        waits until it is whole."""
        hidden = self._special_ids.difference(map(self.id_of, shown))
        # A token decodes differently at the very start of a text. Any word before it will prevent that.
        word = self.encode("a")
        context = word if after and after[-1] not in self._special_ids else []
        step = stream_decoder(self._codec, context)
        pending: list[int] = []

        def flushed() -> str:
            whole, before = (
                self._codec.decode(each, skip_special_tokens=False) for each in (context + pending, context)
            )
            return str(whole[len(before) :])

        for token in tokens:
            if token in hidden:
                continue
            pending.append(token)
            try:
                piece = step(token)
            except Exception:  # Stray bytes can spoil the character before them. The library raises no narrower type.
                piece = flushed()
                step = stream_decoder(self._codec, word)
            if piece:
                yield piece
                pending = []
                context = word
        if piece := flushed():
            yield piece

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._codec.decode(list(tokens), skip_special_tokens=not with_special))


def _named_template(templates: object, name: str) -> str | None:
    listed = templates if isinstance(templates, list) else []
    named = (each.get("template") for each in listed if isinstance(each, dict) and each.get("name") == name)
    return next((source for source in named if isinstance(source, str)), None)


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE)
    source = settings.get("chat_template") or optional_json(folder / _OLDER_TEMPLATE).get("chat_template")
    source = _named_template(source, "default") or source
    if source is not None and not isinstance(source, str):
        raise InputError(f'"chat_template" in {folder / SETTINGS} has no default text.', f"put one in {TEMPLATE}")
    return source
