"""Have a child process export a checkpoint or a .pt2 file, unless the build cache holds the result."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from inlay import cache, progress, resources
from inlay.errors import InputError, VendorError, explain_os_errors
from inlay.files import sha256_of_all
from inlay.load.pytorch.messages import ANSWER_FILE, DATA_FILE, ONNX_FILE, ExportKind, ExportReply, Request
from inlay.tool import run_module

_EXPORTER = ("torch", "onnxscript")
_REQUIRED_LIBRARIES = {"pt2": (), "timm": ("timm",), "transformers": ("transformers",)}
# Some backbones of `transformers` are timm's.
_OPTIONAL_LIBRARIES = {"transformers": ("timm",)}


def require_packages(name: str, kind: ExportKind) -> list[str | None]:
    """Refuse unless the packages that export this kind of model are installed, and return their versions."""
    versions: list[str | None] = []
    for package in (*_EXPORTER, *_REQUIRED_LIBRARIES[kind]):
        version = resources.installed_version(package)
        if not version:
            raise VendorError(
                f"{name} is a PyTorch model, and exporting it needs {package}, which is not installed.",
                'install Inlay with its "torch" extra: pip install ".[torch]"',
            )
        versions.append(version)
    for package in _OPTIONAL_LIBRARIES.get(kind, ()):
        versions.append(resources.installed_version(package))
    return versions


@contextlib.contextmanager
def exported(request: Request, files: Sequence[Path], revision: str | None) -> Iterator[tuple[Path, ExportReply]]:
    """The ONNX file, which is there until the block ends. `files` are all that the export reads."""
    versions = require_packages(request.name, request.kind)
    content: object
    if revision:
        content = (request.name, revision)
    else:
        with explain_os_errors(request.path):
            content = sha256_of_all(files)
    with cache.entry(request.kind, request.wanted, content, versions) as entry:
        folder = entry.folder
        with explain_os_errors(folder):
            answer = _whole_answer(folder) or _export(request, folder)
        yield folder / ONNX_FILE, answer


def _export(request: Request, folder: Path) -> ExportReply:
    (folder / ANSWER_FILE).unlink(missing_ok=True)
    with progress.step("export from PyTorch"):
        run_module("PyTorch's exporter", "inlay.load.pytorch.child", [request.model_dump_json()], folder)
    answer = ExportReply.model_validate_json((folder / ANSWER_FILE).read_bytes())
    if answer.error:
        raise InputError(*answer.error)
    answer.sha256 = _digest(folder)
    (folder / ANSWER_FILE).write_bytes(answer.model_dump_json().encode())
    return answer


def _whole_answer(folder: Path) -> ExportReply | None:
    """The answer of an earlier export, if the cache holds one whose files are undamaged."""
    with contextlib.suppress(OSError, ValueError):
        answer = ExportReply.model_validate_json((folder / ANSWER_FILE).read_bytes())
        if answer.sha256 == _digest(folder):
            return answer
    return None


def _digest(folder: Path) -> str:
    return sha256_of_all([folder / ONNX_FILE, folder / DATA_FILE])
