"""The tokens that `transformers` gives a language model for some texts and chats."""

from datetime import datetime

import jinja2
import transformers

from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryReply, Question


def answer(question: Question) -> LibraryReply:
    """A chat has no tokens where the model has no template, or one that refuses it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
    texts = []
    for text in question.details["texts"]:
        tokens = tokenizer(text)["input_ids"]
        # Some tokenizers close each text for training. A prompt is to be continued, so it stays open.
        if tokens[-1] == tokenizer.eos_token_id:
            tokens.pop()
        texts.append(tokens)

    now = datetime.fromisoformat(question.details["now"])
    chats: list[object] = []
    for messages in question.details["chats"]:
        if not tokenizer.chat_template:
            chats.append(None)
            continue
        try:
            tokens = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=False, strftime_now=now.strftime
            )
        except jinja2.TemplateError:
            tokens = None
        chats.append(tokens)
    return LibraryReply({"texts": texts, "chats": chats})
