"""The tokens that `transformers` gives a language model for some texts and chats."""

import json
from datetime import datetime

import jinja2
import transformers

from inlay.load.pytorch.messages import OWN_FILES_ONLY
from inlay.load.pytorch.questions import LibraryReply, Question


def answer(question: Question) -> LibraryReply:
    """A chat has no tokens where the model has no template, or one that refuses it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
    if isinstance(tokenizer, transformers.GPT2Tokenizer):
        # This class drops a split of the file's own, with which the model was trained. Inlay keeps it.
        as_it_stands = transformers.TokenizersBackend.from_pretrained(question.path, **OWN_FILES_ONLY)
        steps = json.loads(as_it_stands.backend_tokenizer.to_str())["pre_tokenizer"] or {}
        if len(steps.get("pretokenizers", ())) > 1:
            tokenizer.backend_tokenizer.pre_tokenizer = as_it_stands.backend_tokenizer.pre_tokenizer
            tokenizer.backend_tokenizer.normalizer = as_it_stands.backend_tokenizer.normalizer
            tokenizer.backend_tokenizer.model = as_it_stands.backend_tokenizer.model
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
