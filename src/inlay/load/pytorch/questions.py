"""What a model's own library is asked in a child process, and what it replies. Both are files in its working folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from inlay.graph.arrays import Array

QUESTION_FILE = "question.json"
REPLY_FILE = "reply.npz"
_VALUES = "#values"


@dataclass(frozen=True)
class LibraryQuestion:
    # This names a module of `child`, whose `answer` takes the question and gives a `LibraryReply`.
    answerer: str
    # The library comes first, and then whatever else the answerer needs. PyTorch is hidden from it unless it is listed.
    packages: tuple[str, ...]
    # This is the model's folder, as an absolute path.
    path: str
    # These are the answerer's own, such as the texts.
    details: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> str:
        """The JSON is in ASCII, whose escapes can hold even a file's name that is not UTF-8."""
        return json.dumps(asdict(self))


@dataclass(frozen=True)
class LibraryReply:
    # These must be such as JSON can hold.
    values: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)

    def packed(self) -> dict[str, Array]:
        """The whole reply as arrays, which a .npz file or the build cache can hold."""
        encoded = json.dumps(self.values).encode()
        return {_VALUES: np.frombuffer(encoded, np.uint8), **self.arrays}

    @classmethod
    def unpacked(cls, stored: dict[str, Array]) -> Self:
        arrays = dict(stored)
        values = json.loads(arrays.pop(_VALUES).tobytes())
        return cls(values, arrays)


def described(error: BaseException, *paths: str) -> str:
    """An error of the library's, as part of a sentence. A bundle keeps it, so it has only the names of these paths."""
    message = str(error)
    for path in paths:
        message = message.replace(path, Path(path).name)
    words = " ".join(message.split())[:200].rstrip(".")
    return f"{type(error).__name__}: {words.encode(errors='replace').decode()}"
