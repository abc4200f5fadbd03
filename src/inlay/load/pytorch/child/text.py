"""The tokenizer of a checkpoint, as its library makes it."""

from typing import Any

import torch
import transformers

from inlay.errors import InputError
from inlay.load.pytorch.child.to_onnx import TorchTensors
from inlay.load.pytorch.messages import OWN_FILES_ONLY, ExportReply, Request


def load_tokenizer(request: Request) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(request.path, **OWN_FILES_ONLY)
    export_it = "export the model as ONNX, build that file as plain tensors, and tokenize its texts yourself"
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"the tokenizer of {request.name} is {type(tokenizer).__name__}, which no tokenizer.json can hold.",
            export_it,
        )
    if tokenizer.split_special_tokens:
        raise InputError(f'{request.name} has "split_special_tokens", which no tokenizer.json can hold.', export_it)
    return tokenizer


def text_reply(tokenizer: Any) -> ExportReply:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    return ExportReply(
        tokenizer=backend.to_str(),
        padding_token=tokenizer.pad_token_id,
        cuts_from_the_left=tokenizer.truncation_side == "left",
    )


def example_text(tokenizer: Any, names: list[str], words: int, padding: int) -> TorchTensors:
    ids = tokenizer(" ".join("abcdefghi"[:words]))["input_ids"]
    rows = {
        "input_ids": ids + [tokenizer.pad_token_id or 0] * padding,
        "attention_mask": [1] * len(ids) + [0] * padding,
        "token_type_ids": [0] * (len(ids) + padding),
    }
    return {name: torch.tensor([rows[name]]) for name in names}
