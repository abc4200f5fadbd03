"""Read text, JSON and TOML as editors on any system save them, and write a file whole or not at all."""

import codecs
import contextlib
import hashlib
import json
import os
import tempfile
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from inlay.errors import SCRATCH_PREFIX, InputError, explain_os_errors

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 32

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_ENCODING_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    encoding = next((name for mark, name in _ENCODING_MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} of {path} is not {encoding.upper()} text.", "save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds binary data, not text.", "name a text file, saved as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, where: str) -> Any:
    too_deep = InputError(f"{where} nests deeper than the limit of {MAX_JSON_DEPTH} levels.", "flatten it")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}.", "correct it, or fetch the file again") from None
    level = [document]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = (item for item in level if isinstance(item, dict | list))
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    if level:
        raise too_deep
    return document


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
    """Yield a draft beside `path`, which takes its place if the block ends well."""
    with explain_os_errors(path):
        destination = path.expanduser().resolve()
        if destination.is_dir() or (unless_it_is and destination == unless_it_is.expanduser().resolve()):
            raise InputError(f"{path} is a folder, or is the input.", "name another file to write")
        if destination.exists() and not destination.is_file():  # a pipe or a device, which cannot be replaced
            yield path
            return
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = destination.with_name(f".{destination.name}.{os.getpid()}")
        try:
            draft.touch()
            yield draft
            draft.replace(destination)
        finally:
            draft.unlink(missing_ok=True)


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
    return hashlib.sha256(" ".join(map(sha256, paths)).encode()).hexdigest()
