"""Turn a prompt into tokens that fit a bundle."""

from __future__ import annotations

import os

from inlay.bundle.folder import Bundle
from inlay.errors import InputError
from inlay.llm.chat import Messages, checked_messages
from inlay.llm.tokenizer import Tokenizer
from inlay.runtime.loading import On, choose_place, what_runs

Prompt = str | Messages


def encode_prompt(prompt: Prompt, tokenizer: Tokenizer, context_length: int) -> list[int]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    tokens = tokenizer.encode_chat(checked_messages(messages, "the prompt"), open_answer=True)
    if not tokens:
        raise InputError("the prompt is empty.", "give the model some text to continue")
    if len(tokens) > context_length:
        raise InputError(
            f"the prompt is {len(tokens):,} tokens long with its chat template, "
            f"and the bundle's context holds {context_length:,}.",
            "shorten the prompt, or build again with a larger --context-length",
        )
    return tokens


def preview(folder: str | os.PathLike[str], prompt: Prompt, on: On) -> str:
    """Say what would run, or refuse the prompt at once: opening the bundle's graphs first could take minutes."""
    bundle = Bundle.open(folder)
    context_length = bundle.manifest.llm.context_length
    bundle.check_files("host")
    encode_prompt(prompt, Tokenizer(bundle.folder), context_length)
    return what_runs(bundle, choose_place(bundle, on))
