"""Load and call a tokenizer with either generation of its library, as `transformers` often pins the older one."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from inlay.errors import InputError


def load_codec(definition: str, path: Path | str) -> Any:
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


def added_tokens_of(codec: Any) -> dict[int, Any]:
    return dict(codec.added_tokens if hasattr(codec, "added_tokens") else codec.get_added_tokens_decoder())


def stream_decoder(codec: Any, context: list[int]) -> Callable[[int], str | None]:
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
