"""Open a bundle, check its files, and save its manifest."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from inlay.bundle.layout import MANIFEST
from inlay.bundle.manifest import FORMAT, Manifest, Role, StoredFile
from inlay.bundle.migration import migrated
from inlay.errors import InputError, describe_invalid, explain_os_errors
from inlay.files import json_bytes, read_json_object, sha256, written_whole

_RESTORE = "copy the bundle again, or run `inlay build` again"
_Part = TypeVar("_Part", bound=BaseModel)


class NewerFormatError(InputError):
    """A bundle that a later release wrote, which is not to be taken for a damaged one."""


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Bundle:
        path = Path(folder).expanduser() / MANIFEST
        with explain_os_errors(path):
            if not path.is_file():
                if path.parent.is_dir():
                    why = f"it has no {MANIFEST}"
                else:
                    why = "there is no such folder"
                raise InputError(f"{folder} is not a bundle: {why}.", "name a folder that `inlay build` wrote")
        document = read_json_object(path)
        version = document.get("format")
        if type(version) is not int or version < 1:
            raise InputError(f'{path} has no valid "format".', _RESTORE)
        if version > FORMAT:
            raise NewerFormatError(
                f"{folder} has bundle format {version}, and this Inlay reads up to {FORMAT}.", "upgrade Inlay"
            )
        try:
            current = migrated(document)
        except KeyError as error:
            raise InputError(f'in {path}, "{error.args[0]}" is missing.', _RESTORE) from None
        except (TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{path} is damaged: {error}.", _RESTORE) from None
        return cls(path.parent.absolute(), _parsed(Manifest, current, path))

    def parse(self, kind: type[_Part], part: Mapping[str, Any]) -> _Part:
        """Read a part of the manifest whose schema belongs to a task or a back end."""
        return _parsed(kind, part, self.folder / MANIFEST)

    def damaged(self, fault: str) -> InputError:
        return InputError(f"in {self.folder / MANIFEST}, {fault}.", _RESTORE)

    def check_files(self, *roles: Role) -> None:
        """Refuse a changed file here, with its name, before a vendor's library can crash on it."""
        files = self.manifest.files
        if "portable" in roles and self.manifest.binaries and not self.manifest.size("portable"):
            raise InputError(
                f"{self.folder} was exported for a device, and has no portable graphs.",
                "use the bundle that it was exported from",
            )
        for role in roles:
            for name in self.manifest.needed_files(role):
                if name not in files or files[name].role not in roles:
                    raise InputError(f'{name} is not among the "files" of {self.folder / MANIFEST}.', _RESTORE)
        for name, file in files.items():
            # Config files are left out: they are the user's to edit, and nothing in Inlay runs from them.
            if file.role in roles and file.role != "config":
                _check_file(self.folder / name, file)

    def save(self, manifest: Manifest) -> None:
        """Replace the manifest. The caller has had the bundle's turn since it opened the bundle."""
        with written_whole(self.folder / MANIFEST) as temporary:
            temporary.write_bytes(json_bytes(manifest.model_dump(mode="json")))


def _check_file(path: Path, file: StoredFile) -> None:
    with explain_os_errors(path):
        if not path.is_file():
            raise InputError(f"{path} is missing.", _RESTORE)
        size = path.stat().st_size
        if size != file.bytes:
            raise InputError(f"{path} has {size:,} bytes, and was built with {file.bytes:,}.", _RESTORE)
        if sha256(path) != file.sha256:
            raise InputError(f"{path} has changed since it was built.", _RESTORE)


def _parsed(kind: type[_Part], document: Mapping[str, Any], path: Path) -> _Part:
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise InputError(f"in {path}, {describe_invalid(error)}.", _RESTORE) from None
