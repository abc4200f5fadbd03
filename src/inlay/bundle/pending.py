"""A bundle that is being written. Whoever adds a file says what its role is."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from inlay import progress
from inlay.bundle import layout
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Role, StoredFile
from inlay.bundle.staging import require_space
from inlay.files import json_bytes, sha256
from inlay.graph.store import WeightStore


class PendingBundle:
    def __init__(self, folder: Path, output: Path) -> None:
        self.folder = folder
        # Messages name the bundle by the place where it will be in the end.
        self.output = output
        self._roles: dict[str, Role] = {}
        self._finished: dict[str, StoredFile] = {}
        self._stores: dict[str, WeightStore] = {}
        self._model: str | None = None
        self._models_of_files: dict[str, str] = {}

    @contextlib.contextmanager
    def writing(self, model: str) -> Iterator[None]:
        """The files that the block adds belong to this model."""
        self._model = model
        try:
            yield
        finally:
            self._model = None

    def has(self, name: str) -> bool:
        return name in self._roles

    def add(self, name: str, role: Role) -> Path:
        """Record a file's role, and return the path to write it at."""
        self._claim(name)
        self._roles[name] = role
        self._finished.pop(name, None)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_the_rest(self, role: Role) -> None:
        """Give this role to every file that has none yet, after a vendor's tool has written to the folder."""
        self._roles = dict.fromkeys(self._on_disk(), role) | self._roles

    def store(self, name: str, role: Role) -> WeightStore:
        """The data file of this name, which is started on first use."""
        self._claim(name)
        if name not in self._stores:
            self._stores[name] = WeightStore(self.add(name, role))
        return self._stores[name]

    def copy_from(self, bundle: Bundle, *roles: Role) -> None:
        with progress.step("copy the bundle's files"):
            bundle.check_files(*roles)
            for name, file in bundle.manifest.files.items():
                source = bundle.folder / name
                # The user may have removed a config file.
                if file.role not in roles or not source.exists():
                    continue
                shutil.copyfile(source, self.add(name, file.role))
                # A config file may have been edited, so it is hashed again.
                if file.role != "config":
                    self._finished[name] = file

    def finished(self, name: str) -> StoredFile:
        """The record of a file that will not change any more. It is hashed only once."""
        if name not in self._finished:
            path = self.folder / name
            self._finished[name] = StoredFile(role=self._roles[name], bytes=path.stat().st_size, sha256=sha256(path))
        return self._finished[name]

    def mark_edited(self, name: str) -> None:
        self._finished[name] = self.finished(name).changed(edited=True)

    def require_space(self, needed: int) -> None:
        require_space(self.folder, needed, self.output, "free some space, or write to another disk")

    def clear(self, model: str) -> None:
        """Remove one model's files, and those that are no model's, such as the compiler's."""
        for name in {*self._on_disk(), *self._roles}:
            owner = self._models_of_files.get(name)
            if owner is not None and owner != model:
                continue
            (self.folder / name).unlink(missing_ok=True)
            for records in (self._roles, self._finished, self._stores, self._models_of_files):
                records.pop(name, None)

    def as_bundle(self, manifest: Manifest) -> Bundle:
        """The files written so far, as a bundle that can be run. Its manifest has each one's role, size and hash."""
        files = {}
        for name in sorted(self._on_disk()):
            record = self.finished(name)
            if name in manifest.files:
                # The fields that a later release gave the file stay with it.
                record = manifest.files[name].changed(**dict(record))
            files[name] = record
        return Bundle(self.folder, manifest.changed(files=files))

    def seal(self, manifest: Manifest) -> Manifest:
        manifest = self.as_bundle(manifest).manifest
        (self.folder / layout.MANIFEST).write_bytes(json_bytes(manifest.model_dump(mode="json")))
        return manifest

    def _claim(self, name: str) -> None:
        if self._model is not None:
            owner = self._models_of_files.setdefault(name, self._model)
            assert owner == self._model, f"the models {owner} and {self._model} both write {name}"

    def _on_disk(self) -> list[str]:
        return [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
