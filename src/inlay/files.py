"""Read text, JSON and TOML as editors on any system save them, and write a file whole or not at all."""

import contextlib
import hashlib
import json
import os
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import JsonValue, TypeAdapter, ValidationError

from inlay.errors import SCRATCH_PREFIX, InputError, explain_os_errors

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 * 2**20
# This is how deep pydantic follows a value, and it cannot be set. A thread's stack is smaller on Windows.
MAX_JSON_DEPTH = 98 if sys.platform == "win32" else 254
_JSON_VALUE: TypeAdapter[JsonValue] = TypeAdapter(JsonValue)


def refuse_lfs_pointer(path: Path, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself.", "run `git lfs pull` in its repository")


def read_text(path: Path) -> str:
    """The file's text, with no byte-order mark and with every line ending as a line feed."""
    with explain_os_errors(path), path.open("rb") as file:
        raw = file.read(MAX_TEXT_BYTES + 1)
    if len(raw) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.", "use a shorter file")
    refuse_lfs_pointer(path, raw)
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        encoding = error.encoding.upper()
        raise InputError(f"line {line} of {path} is not {encoding} text.", "save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds binary data, not text.", "name a text file, saved as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, where: str) -> Any:
    """The document in `text`. An error names it by `where`."""
    try:
        return _JSON_VALUE.validate_python(json.loads(text))
    except (RecursionError, ValidationError):
        raise InputError(f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels.", "flatten it") from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.", "correct it, or fetch the file again") from None


def read_json_object(path: Path) -> dict[str, Any]:
    document = parse_json(read_text(path), str(path))
    if not isinstance(document, dict):
        raise InputError(f"{path} does not hold a JSON object.", "correct it, or fetch the file again")
    return document


def read_toml(path: Path, next_step: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.", next_step) from None


def json_bytes(document: object) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


@contextlib.contextmanager
def written_whole(path: Path, unless_it_is: Path | None = None) -> Iterator[Path]:
    """Yield a temporary file beside `path`, which takes its place if the block ends well."""
    with explain_os_errors(path):
        destination = path.expanduser().resolve()
        is_the_input = unless_it_is is not None and destination == unless_it_is.expanduser().resolve()
        if destination.is_dir() or is_the_input:
            raise InputError(f"{path} is a folder, or is the input.", "name another file to write")
        if destination.exists() and not destination.is_file():
            # A pipe or a device cannot be replaced, so it is written directly.
            yield path
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary = destination.with_name(f".{destination.name}.{os.getpid()}")
        try:
            temporary.touch()
            yield temporary
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. On Windows a file that is still mapped cannot be removed, and that is no error."""
    with (
        explain_os_errors(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as folder,
    ):
        yield Path(folder)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sha256_of_all(paths: Iterable[Path]) -> str:
    digests = " ".join(sha256(path) for path in paths)
    return hashlib.sha256(digests.encode()).hexdigest()
