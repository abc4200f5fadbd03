"""What was measured, and of which code. It is committed, so any machine knows which figures a change has outdated."""

import ast
import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from job import Cells

ROOT = Path(__file__).resolve().parents[1]
FILE = ROOT / "benchmarks/measured.json"
# A new release of one of these can move any figure.
_TOOLS = ("onnxruntime", "onnxruntime-qnn", "ethos-u-vela", "ai-edge-litert", "transformers")


class Ledger:
    """A record has the `rows` that a measurement gave, its `inputs`, the name of the list of `files` that it used, and
    the digest of their `code` at the time. One whose files are not known is outdated."""

    def __init__(self) -> None:
        stored = {"records": {}, "files": {}}
        if FILE.exists():
            stored = json.loads(FILE.read_text(encoding="utf-8"))
        self._records: dict[str, dict] = stored["records"]
        # Many measurements use the same several hundred files.
        self._files: dict[str, str] = stored["files"]

    def rows(self, key: str) -> list[Cells]:
        return self._records.get(key, {}).get("rows", [])

    def is_current(self, key: str, inputs: dict) -> bool:
        record = self._records.get(key)
        if record is None or record["files"] is None:
            return False
        if any(record["inputs"].get(name) != value for name, value in inputs.items()):
            return False
        return record["code"] == code_digest(self._files[record["files"]].split())

    def add(self, key: str, rows: list[Cells], inputs: dict, files: Iterable[str]) -> None:
        listed = " ".join(sorted(files))
        name = digest([listed.encode()])
        self._files[name] = listed
        self._records[key] = {"rows": rows, "inputs": inputs, "files": name, "code": code_digest(listed.split())}

    def save(self, keys: Iterable[str]) -> None:
        """Only the records of these keys are kept."""
        records = {key: self._records[key] for key in keys if key in self._records}
        used = {record["files"] for record in records.values()}
        files = {name: listed for name, listed in sorted(self._files.items()) if name in used}
        unfinished = FILE.with_suffix(".unfinished")
        text = json.dumps({"records": records, "files": files}, indent=1, ensure_ascii=False)
        unfinished.write_text(text + "\n", encoding="utf-8")
        unfinished.replace(FILE)


def digest(pieces: Iterable[bytes]) -> str:
    whole = hashlib.sha256()
    for piece in pieces:
        whole.update(hashlib.sha256(piece).digest())
    return whole.hexdigest()[:16]


def code_digest(files: Iterable[str]) -> str:
    return digest([_pinned_tools(), *map(_meaning, files)])


@functools.cache
def _pinned_tools() -> bytes:
    pins = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
    return " ".join(pin for pin in pins if pin.partition("==")[0] in _TOOLS).encode()


@functools.cache
def _meaning(file: str) -> bytes:
    """A file's content. That of Python source is without its comments, its docstrings and its layout."""
    path = ROOT / file
    if not path.is_file():
        return b""
    if path.suffix != ".py":
        return path.read_bytes()
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        may_have_docstring = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if may_have_docstring and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree).encode()
