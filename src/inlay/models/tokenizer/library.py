"""The calls of the `tokenizers` library that can fail on a user's input."""

from pathlib import Path

import tokenizers

from inlay.errors import InputError


def parse_tokenizer(definition: str, where: Path | str) -> tokenizers.Tokenizer:
    """The tokenizer that the text of a tokenizer.json defines, without its padding and truncation."""
    try:
        tokenizer = tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # The library raises no narrower type.
        raise InputError(f"{where} is not a tokenizer that can be read: {error}.", "fetch the file again") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def bare_tokens(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    """The text's tokens, with no special ones around them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text holds bytes that are not valid Unicode.", "give it as UTF-8") from None
    return list(tokenizer.encode(text, add_special_tokens=False).ids)
