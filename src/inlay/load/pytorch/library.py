"""Ask a model's own library what it makes of raw items, beside the build's other work.

Both sides of a build's verdict go through Inlay's readers, so only the library can show a fault in those. To compare,
a task writes two things. One is a module in `child`, which shares no code with the readers:

    def answer(question: LibraryQuestion) -> LibraryReply:
        tokenizer = transformers.AutoTokenizer.from_pretrained(question.path, **OWN_FILES_ONLY)
        return LibraryReply({"ids": tokenizer(question.details["text"])["input_ids"]})

The other is a `program.LibraryComparison`, which it sets as `Program.comparison`. Only a build calls on it:

    class TokenComparison:
        def inquiry(self, program: Program) -> Inquiry:
            question = LibraryQuestion("tokens", ("transformers",), str(folder), details={"text": TEXT})
            return Inquiry(question, files=[folder / "tokenizer.json"])

        def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
            if reply.values["ids"] != own_ids(TEXT):
                return [Judgement("doubtful", "The tokens differ from those of transformers. ...")]
            return [Judgement("good", "The tokens are those of transformers.")]

`pipeline/library.py` does the rest: it claims nothing where the library is missing, and reports one that fails.
"""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from inlay import cache, resources
from inlay.errors import SCRATCH_PREFIX, explain_os_errors
from inlay.files import sha256
from inlay.load.pytorch.questions import QUESTION_FILE, REPLY_FILE, LibraryQuestion, LibraryReply
from inlay.tool import started_module

_STEP = "reply"
# The versions of these packages can change a reply too.
_UNDERLYING_PACKAGES = ("tokenizers", "pillow", "torchvision", "timm")


@dataclass(frozen=True)
class Inquiry:
    """A question, and all that its reply depends on. The model's place is no part of that."""

    question: LibraryQuestion
    # The library reads these.
    files: Sequence[Path] = ()
    # Whatever else counts, such as a known hash of large weights, is taken by its `repr`.
    facts: object = None
    # These files are written to the answerer's working folder.
    attachments: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def library(self) -> str:
        return self.question.packages[0]

    @property
    def can_be_answered(self) -> bool:
        return all(resources.installed_version(package) for package in self.question.packages)


@contextlib.contextmanager
def asked(inquiry: Inquiry) -> Iterator[Callable[[], LibraryReply]]:
    """Start the child, unless the build cache has its reply. The child ends with the block.

    This yields the call that waits for the reply, which raises `VendorError` if the library failed.
    """
    key = _cache_key(inquiry)
    # The entry is not held while the child runs, or builds that share a tokenizer would have to take turns.
    stored = None
    with cache.entry(*key) as entry:
        if entry.has(_STEP):
            stored = entry.load(_STEP)
    if stored is not None:
        yield lambda: LibraryReply.unpacked(stored)
        return

    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as scratch:
        folder = Path(scratch)
        with explain_os_errors(folder):
            (folder / QUESTION_FILE).write_bytes(inquiry.question.as_json().encode())
            for name, content in inquiry.attachments.items():
                (folder / name).write_bytes(content)
        with started_module(inquiry.library, "inlay.load.pytorch.child.answering", [], folder) as wait:

            def reply() -> LibraryReply:
                wait()
                with np.load(folder / REPLY_FILE) as file:
                    arrays = dict(file)
                with cache.entry(*key) as entry:
                    entry.save(_STEP, arrays)
                return LibraryReply.unpacked(arrays)

            yield reply


def _cache_key(inquiry: Inquiry) -> tuple[object, ...]:
    question = inquiry.question
    versions = [resources.installed_version(name) for name in (*question.packages, *_UNDERLYING_PACKAGES)]
    with explain_os_errors(question.path):
        files = [(path.name, sha256(path)) for path in inquiry.files]
    attachments = [(name, hashlib.sha256(content).hexdigest()) for name, content in inquiry.attachments.items()]
    return replace(question, path="").as_json(), versions, files, inquiry.facts, attachments
