"""The tokens that `transformers` gives a language model for some texts and chats."""

import json
from datetime import datetime
from typing import Any

import jinja2
import transformers

from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryQuestion, LibraryReply


def answer(question: LibraryQuestion) -> LibraryReply:
    tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
    has_own_split = _restore_own_split(tokenizer, question.path)
    texts = []
    for text in question.details["texts"]:
        tokens = tokenizer(text)["input_ids"]
        # Some tokenizers close each text for training. A prompt is to be continued, so it stays open.
        if tokens[-1] == tokenizer.eos_token_id:
            tokens.pop()
        texts.append(tokens)

    chats = [_chat(tokenizer, messages) for messages in question.details["chats"]]
    return LibraryReply({"texts": texts, "chats": chats, "has_own_split": has_own_split})


def _chat(tokenizer: Any, messages: list[dict[str, str]]) -> dict[str, Any] | None:
    """Its tokens, and when they were made, as some templates give the date.

    It is None where the model has no template, or one that refuses this chat.
    """
    if not tokenizer.chat_template:
        return None
    try:
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except jinja2.TemplateError:
        return None
    return {"tokens": tokens, "time": datetime.now().isoformat()}


def _restore_own_split(tokenizer: Any, path: str) -> bool:
    """Give the tokenizer back any split that GPT-2's class has dropped, and return whether there was one.

    tokenizer.json may also split numbers into digits, say. The model was trained with that, so Inlay keeps it.
    """
    if not isinstance(tokenizer, transformers.GPT2Tokenizer):
        return False
    as_saved = transformers.TokenizersBackend.from_pretrained(path, **OWN_FILES_ONLY).backend_tokenizer
    splits = json.loads(as_saved.to_str())["pre_tokenizer"] or {}
    if len(splits.get("pretokenizers", ())) <= 1:
        return False
    tokenizer.backend_tokenizer.pre_tokenizer = as_saved.pre_tokenizer
    tokenizer.backend_tokenizer.normalizer = as_saved.normalizer
    tokenizer.backend_tokenizer.model = as_saved.model
    return True
