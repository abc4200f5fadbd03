"""A model's tokenizer and chat template, from its folder or from a bundle."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import tokenizers

from inlay.errors import InputError
from inlay.files import json_bytes, read_json_object, read_text
from inlay.models.chat import THINKING, ChatTemplate, Messages
from inlay.models.markers import MarkerGuard

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = "special_tokens_map.json"
_OLDER_TEMPLATE = "chat_template.json"
FILES = (TOKENIZER, SETTINGS, TEMPLATE, _SPECIAL_TOKENS, _OLDER_TEMPLATE)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TWO_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int | None = None) -> None:
        """Text that has a token at `vocab_size` or beyond is refused, as the model has no embedding for it."""
        if not (folder / TOKENIZER).is_file():
            raise InputError(
                f"{folder} has no {TOKENIZER}.",
                "copy it from the model's repository; `AutoTokenizer.save_pretrained` writes one from older files",
            )
        self._vocab_size = vocab_size
        self._settings = _optional_json(folder / _SPECIAL_TOKENS) | _optional_json(folder / SETTINGS)
        self._special = {
            key: text
            for key, value in self._settings.items()
            if key.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        self.definition = read_text(folder / TOKENIZER)
        self._codec = load_codec(self.definition, folder / TOKENIZER)
        if missing := self._listed_only_in_the_settings():
            document = json.loads(self.definition)
            self.definition = json.dumps(document | {"added_tokens": [*document.get("added_tokens", ()), *missing]})
            self._codec = load_codec(self.definition, folder / SETTINGS)
        self._added = _added_tokens(self._codec)
        self._special_ids = frozenset(number for number, token in self._added.items() if token.special)
        source = _template_source(folder, self._settings)
        self.template = ChatTemplate(source, self._special) if source else None
        for_tools = _named_template(self._settings.get("chat_template"), "tool_use")
        self.template_for_tools = ChatTemplate(for_tools, self._special) if for_tools else self.template

    def _listed_only_in_the_settings(self) -> list[dict[str, Any]]:
        """The added tokens that `transformers` would take from there."""
        listed = self._settings.get("added_tokens_decoder")
        entries = [
            {"id": int(number), "content": entry["content"], **{flag: bool(entry.get(flag)) for flag in _TOKEN_FLAGS}}
            for number, entry in (listed.items() if isinstance(listed, dict) else ())
            if number.isdecimal() and isinstance(entry, dict) and isinstance(entry.get("content"), str)
        ]
        known = {token.content for token in _added_tokens(self._codec).values()}
        return sorted((entry for entry in entries if entry["content"] not in known), key=lambda entry: entry["id"])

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
        step = _stream_decoder(self._codec, context)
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
                step = _stream_decoder(self._codec, word)
            if piece:
                yield piece
                pending = []
                context = word
        if piece := flushed():
            yield piece

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._codec.decode(list(tokens), skip_special_tokens=not with_special))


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


def _added_tokens(codec: Any) -> dict[int, Any]:
    return dict(codec.added_tokens if hasattr(codec, "added_tokens") else codec.get_added_tokens_decoder())


def _stream_decoder(codec: Any, context: list[int]) -> Callable[[int], str | None]:
    stream: Any = codec.decode_stream(context) if hasattr(codec, "decode_stream") else None
    if stream:
        return functools.partial(stream.step)
    older: Any = tokenizers.decoders.DecodeStream(context)
    return functools.partial(older.step, codec)


def bare_tokens(codec: Any, text: str) -> list[int]:
    """The text's tokens, with no special ones around them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text holds bytes that are not valid Unicode.", "give it as UTF-8") from None
    return list(codec.encode(text, add_special_tokens=False).ids)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _named_template(templates: object, name: str) -> str | None:
    listed = templates if isinstance(templates, list) else []
    named = (each.get("template") for each in listed if isinstance(each, dict) and each.get("name") == name)
    return next((source for source in named if isinstance(source, str)), None)


def _template_source(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / TEMPLATE).is_file():
        return read_text(folder / TEMPLATE)
    source = settings.get("chat_template") or _optional_json(folder / _OLDER_TEMPLATE).get("chat_template")
    source = _named_template(source, "default") or source
    if source is not None and not isinstance(source, str):
        raise InputError(f'"chat_template" in {folder / SETTINGS} has no default text.', f"put one in {TEMPLATE}")
    return source
