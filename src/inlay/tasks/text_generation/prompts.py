"""Turn a prompt into tokens that fit a bundle."""

from dataclasses import dataclass

from inlay.errors import InputError
from inlay.models.chat import Messages, checked_messages
from inlay.models.tokenizer import Tokenizer


class PromptTooLongError(InputError):
    pass


@dataclass(frozen=True)
class PlainText:
    """To be continued as it stands, with no chat template."""

    text: str


Prompt = str | Messages | PlainText


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, context_length: int) -> list[int]:
    if isinstance(prompt, PlainText):
        if not isinstance(prompt.text, str):
            raise InputError(f"the text to continue is a {type(prompt.text).__name__}.", "give a str")
        tokens = tokenizer.opening + tokenizer.encode(prompt.text)
    else:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        tokens = tokenizer.encode_chat(checked_messages(messages, "the prompt"), open_answer=True)
    if not tokens:
        raise InputError("the prompt is empty.", "give the model some text to continue")
    if len(tokens) > context_length:
        raise PromptTooLongError(
            f"the prompt is {len(tokens):,} tokens long, any chat template included, "
            f"and the bundle's context holds {context_length:,}.",
            "shorten the prompt, or build again with a larger --context-length",
        )
    return tokens
