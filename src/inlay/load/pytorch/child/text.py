"""The tokenizer of a checkpoint, as its library makes it."""

from typing import Any

import torch
import transformers

from inlay.load.pytorch.child.to_onnx import Tensors
from inlay.load.pytorch.messages import OWN_FILES_ONLY, ExportReply, Request


def load_tokenizer(request: Request) -> Any:
    return transformers.AutoTokenizer.from_pretrained(request.path, **OWN_FILES_ONLY)


def text_reply(tokenizer: Any) -> ExportReply:
    return ExportReply(tokenizer=tokenizer.backend_tokenizer.to_str(), padding_token=tokenizer.pad_token_id)


def example_text(tokenizer: Any, names: list[str], words: int, padding: int) -> Tensors:
    ids = tokenizer(" ".join("abcdefghi"[:words]))["input_ids"]
    rows = {
        "input_ids": ids + [tokenizer.pad_token_id or 0] * padding,
        "attention_mask": [1] * len(ids) + [0] * padding,
        "token_type_ids": [0] * (len(ids) + padding),
    }
    return {name: torch.tensor([rows[name]]) for name in names}
