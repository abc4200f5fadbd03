"""What a model's own library is asked in a child process, and what it replies. Both are files in its working folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from inlay.graph.arrays import Array

QUESTION_FILE = "question.json"
REPLY_FILE = "reply.npz"
_VALUES = "#values"


class Question(BaseModel):
    answerer: str  # a module of `child`, which has `answer(question: Question) -> LibraryReply`
    # The library first, and then whatever else the answerer needs. PyTorch is hidden from it unless it is listed.
    packages: tuple[str, ...]
    path: str  # the model's folder, as an absolute path
    details: dict[str, Any] = {}  # the answerer's own, such as the texts


@dataclass(frozen=True)
class LibraryReply:
    values: dict[str, Any]  # in what JSON can hold
    arrays: dict[str, Array] = field(default_factory=dict)

    def packed(self) -> dict[str, Array]:
        return {_VALUES: np.frombuffer(json.dumps(self.values).encode(), np.uint8), **self.arrays}

    @classmethod
    def unpacked(cls, stored: dict[str, Array]) -> Self:
        arrays = dict(stored)
        return cls(json.loads(arrays.pop(_VALUES).tobytes()), arrays)


def described(error: BaseException, question: Question) -> str:
    """An error of the library's, as part of a sentence. A bundle keeps it, so it leaves out the model's place."""
    message = str(error).replace(question.path, Path(question.path).name)
    words = " ".join(message.split())[:200].rstrip(".")
    return f"{type(error).__name__}: {words}"
