"""Finished steps of builds, kept under a hash of all that went into them."""

import contextlib
import functools
import hashlib
import math
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock
import numpy as np
import onnxruntime as ort
import platformdirs

from inlay import progress
from inlay.errors import InputError, explain_os_errors
from inlay.graph.arrays import Array
from inlay.results import CacheResult

FOLDER_VARIABLE = "INLAY_CACHE_DIR"
LIMIT_VARIABLE = "INLAY_CACHE_GB"
DEFAULT_LIMIT_GB = 20
_ENTRY_NAME = re.compile(r"[0-9a-f]{40}")

# No cached step imports these packages, and a test holds that. All the other source counts, and so does a new package.
UNHASHED_PACKAGES = ("cli", "pipeline", "report", "runtime")


class Entry:
    """The steps of one piece of work, each a set of arrays."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, step: str) -> bool:
        """Whether the step is there. A file that a power cut or a failing disk damaged counts as missing."""
        try:
            with zipfile.ZipFile(self._path(step)) as archive:
                return archive.testzip() is None
        except (OSError, EOFError, ValueError, NotImplementedError, RuntimeError, zipfile.BadZipFile):
            return False

    def load(self, step: str, prefix: str = "") -> dict[str, Array]:
        """The step's arrays whose names have this prefix, without it. No other is read."""
        arrays = {}
        with explain_os_errors(self.folder), np.load(self._path(step)) as stored:
            for name in stored:
                if name.startswith(prefix):
                    arrays[name.removeprefix(prefix)] = stored[name]
        return arrays

    def save(self, step: str, arrays: Mapping[str, Array]) -> None:
        unfinished = self.folder / "unfinished"
        with explain_os_errors(self.folder):
            with unfinished.open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            unfinished.replace(self._path(step))

    def drop(self, step: str) -> None:
        self._path(step).unlink(missing_ok=True)

    @property
    def bytes(self) -> int:
        return _size(self.folder)

    def _path(self, step: str) -> Path:
        return self.folder / f"{step}.npz"


@contextlib.contextmanager
def entry(*ingredients: object) -> Iterator[Entry]:
    """Hold the entry for these ingredients, which count by their `repr`. A second build that needs it waits."""
    name = hashlib.sha256(repr((_code(), ingredients)).encode()).hexdigest()[:40]
    limit = limit_bytes()
    with _writable_root() as root:
        lock = filelock.FileLock(root / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            with progress.step("wait for another build"):
                lock.acquire()
        try:
            (root / name).mkdir(exist_ok=True)
            os.utime(root / name)
            yield Entry(root / name)
        finally:
            lock.release()
            _trim(root, limit)


def describe(*, clear: bool = False) -> CacheResult:
    """The cache's size, for `inlay cache`. `clear` first removes all that no running build is using."""
    root = _root()
    limit = limit_bytes()
    freed = 0
    with explain_os_errors(root):
        if clear:
            freed = _trim(root, 0)
        entries = _entries(root)
        size = sum(_size(folder) for folder in entries)
    return CacheResult(str(root), len(entries), size, limit, freed)


def limit_bytes() -> int:
    given = os.environ.get(LIMIT_VARIABLE, "").strip() or DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        size = float(given) * 1e9
        if math.isfinite(size) and size >= 0:
            return int(size)
    raise InputError(f"{LIMIT_VARIABLE} is {given!r}.", "set it to a number of gigabytes, or to 0 to keep nothing")


def home() -> Path:
    base = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("inlay", appauthor=False)
    return Path(base).expanduser().absolute()


def _root() -> Path:
    return home() / "builds"


@contextlib.contextmanager
def _writable_root() -> Iterator[Path]:
    root = _root()
    try:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
        place: contextlib.AbstractContextManager[str] = contextlib.nullcontext(str(root))
    except OSError:  # A read-only home must not stop the work.
        place = tempfile.TemporaryDirectory(prefix="inlay-", ignore_cleanup_errors=True)
    with place as folder:
        yield Path(folder)


def source_digest(package: Path) -> str:
    """A hash of the code and the tables in Inlay's folder that can shape a cached step."""
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.suffix in (".py", ".toml") and name.parts[0] not in UNHASHED_PACKAGES:
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _code() -> tuple[str, ...]:
    """What identifies the code. A checkout changes without a new version number, so the source itself is hashed."""
    return source_digest(Path(__file__).parent), np.__version__, ort.__version__


def _entries(root: Path) -> list[Path]:
    """The cache's entries, the least recently used first."""
    used = {}
    for path in root.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
            if _ENTRY_NAME.fullmatch(path.name):
                used[path] = path.stat().st_mtime_ns
    return sorted(used, key=used.__getitem__)


def _size(folder: Path) -> int:
    total = 0
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                total += path.stat().st_size
    return total


def _trim(root: Path, limit: int) -> int:
    """Remove the least recently used entries until the rest fit in `limit` bytes. Returns the bytes freed."""
    sizes = {path: _size(path) for path in _entries(root)}
    total = sum(sizes.values())
    freed = 0
    for path, size in sizes.items():
        if limit and total - freed <= limit:
            break
        lock = path.with_suffix(".lock")
        with contextlib.suppress(OSError):  # An entry that a build holds is left.
            with filelock.FileLock(lock).acquire(blocking=False):
                shutil.rmtree(path)
                freed += size
            lock.unlink()
    return freed
