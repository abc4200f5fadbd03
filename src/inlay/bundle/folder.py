"""Open a bundle, check its files, and write its manifest."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from inlay import progress
from inlay.bundle.layout import GENAI_CONFIG, MANIFEST, role_of
from inlay.bundle.manifest import FORMAT, File, Manifest, NetworkVerification, Role, Verification
from inlay.errors import InputError, describe_invalid, explain_os_errors
from inlay.files import json_bytes, read_json_object, sha256, written_whole

_RESTORE = "copy the bundle again, or run `inlay build` again"


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Bundle:
        path = Path(folder).expanduser() / MANIFEST
        with explain_os_errors(path):
            if not path.is_file():
                why = f"it has no {MANIFEST}" if path.parent.is_dir() else "there is no such folder"
                raise InputError(f"{folder} is not a bundle: {why}.", "name a folder that `inlay build` wrote")
        document = read_json_object(path)
        version = document.get("format")
        if type(version) is not int or version < 1:
            raise InputError(f'{path} has no valid "format".', _RESTORE)
        if version > FORMAT:
            raise InputError(
                f"{folder} has bundle format {version}, and this Inlay reads up to {FORMAT}.", "upgrade Inlay"
            )
        try:
            return cls(path.parent.absolute(), Manifest.model_validate(document))
        except ValidationError as error:
            raise InputError(f"in {path}, {describe_invalid(error)}.", _RESTORE) from None

    def check_files(self, *roles: Role) -> None:
        """Refuse a changed file here, with its name, before a vendor's library can crash on it."""
        files = self.manifest.files
        if "portable" in roles and self.manifest.binaries and not self.manifest.size("portable"):
            raise InputError(
                f"{self.folder} was exported for a device, and has no portable graphs.",
                "use the bundle that it was exported from",
            )
        for name in (name for role in roles for name in self.manifest.needed_files(role)):
            if name not in files or files[name].role not in roles:
                raise InputError(f'{name} is not among the "files" of {self.folder / MANIFEST}.', _RESTORE)
        for name in self._names(roles):
            path, file = self.folder / name, files[name]
            with explain_os_errors(path):
                if not path.is_file():
                    raise InputError(f"{path} is missing.", _RESTORE)
                if (size := path.stat().st_size) != file.bytes:
                    raise InputError(f"{path} has {size:,} bytes, and was built with {file.bytes:,}.", _RESTORE)
                if sha256(path) != file.sha256:
                    raise InputError(f"{path} has changed since it was built.", _RESTORE)

    def copy_files(self, destination: Path, *roles: Role) -> None:
        with progress.step("copy the bundle's files"):
            self.check_files(*roles)
            for name in self._names(roles):
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, destination / name)

    def genai_config(self) -> dict[str, Any]:
        """As it is now, with the user's edits."""
        path = self.folder / GENAI_CONFIG
        return read_json_object(path) if path.is_file() else {}

    def _names(self, roles: Collection[Role]) -> list[str]:
        """Config files are left out: they are the user's to edit, and nothing in Inlay runs from them."""
        return [name for name, file in self.manifest.files.items() if file.role in roles and file.role != "config"]

    def record(self, verification: Verification | NetworkVerification) -> None:
        """Keep the latest verification for each place."""
        manifest = Bundle.open(self.folder).manifest
        if manifest.files != self.manifest.files:
            raise InputError(f"{self.folder} was built again meanwhile.", "verify it again")
        others = [earlier for earlier in manifest.verified if earlier.ran_on != verification.ran_on]
        write_manifest(self.folder, manifest.model_copy(update={"verified": (*others, verification)}))


def list_files(folder: Path) -> dict[str, File]:
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {
        name: File(role=role_of(name), bytes=path.stat().st_size, sha256=sha256(path))
        for name, path in sorted(paths.items())
        if name != MANIFEST
    }


def write_manifest(folder: Path, manifest: Manifest) -> None:
    with written_whole(folder / MANIFEST) as draft:
        draft.write_bytes(json_bytes(manifest.model_dump(mode="json")))
