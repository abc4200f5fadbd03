"""What in a folder is the user's own, and would be lost if a new bundle took the folder's place."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from inlay.bundle.folder import Bundle, NewerFormatError
from inlay.bundle.layout import MANIFEST, is_bundles_name
from inlay.errors import InputError
from inlay.files import MAX_TEXT_BYTES, sha256

# These begin the names of what file managers leave in any folder that they show, and of a manifest's temporary file.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "._", f".{MANIFEST}.")
_ROLES_TO_EDIT = ("config", "firmware", "application")
# The tokenizer's files have these suffixes, and the user may edit them too.
_TEXT_SUFFIXES = (".jinja", ".json")


def bundle_in(folder: Path) -> Bundle | None:
    """None if the folder has no manifest, or a damaged one."""
    try:
        return Bundle.open(folder)
    except NewerFormatError:
        raise
    except InputError:
        return None


def edited_files(bundle: Bundle) -> list[str]:
    """The files that hold changes of the user's. A graph or a binary that differs is damaged, and is not among them."""
    edited = []
    for name, file in bundle.manifest.files.items():
        path = bundle.folder / name
        is_editable = file.role in _ROLES_TO_EDIT or path.suffix in _TEXT_SUFFIXES
        if is_editable and path.is_file() and (file.edited or sha256(path) != file.sha256):
            edited.append(name)
    return edited


def refuse_to_lose(destination: Path, kept: Collection[str], elsewhere: str) -> None:
    """Raise unless all in the folder is as Inlay wrote it, but for the `kept` files, whose edits carry over.

    `elsewhere` is the step by which the user has the command write to another folder.
    """
    if not destination.exists():
        return
    if not destination.is_dir():
        raise InputError(f"{destination} is a file, not a folder.", elsewhere)
    bundle = bundle_in(destination)
    ours = _own_names(destination, bundle)
    for path in destination.rglob("*"):
        name = path.relative_to(destination).as_posix()
        if name not in ours and not path.name.startswith(_LITTER):
            raise InputError(
                f"{destination} holds {name}, which is not part of a bundle and would be lost.",
                f"move it away, or {elsewhere}",
            )
    lost = []
    if bundle is not None:
        lost = [name for name in edited_files(bundle) if name not in kept]
    if lost:
        raise InputError(
            f"the changes to {', '.join(lost)} in {destination} would be lost.",
            f"move each such file away, and make your changes to the new one; or {elsewhere}",
        )
    if Path.cwd().is_relative_to(destination) or os.path.ismount(destination):
        raise InputError(
            f"{destination} is the current folder or a mount point, and a bundle's folder is replaced whole.",
            f"run the command from outside it, or {elsewhere}",
        )


def _own_names(folder: Path, bundle: Bundle | None) -> set[str]:
    """The names of the files that Inlay wrote in the folder, and of the folders that hold those."""
    if bundle is None:
        files = _files_of_a_damaged_bundle(folder)
    else:
        files = {MANIFEST, *bundle.manifest.files}
    names = set(files)
    for file in files:
        for parent in Path(file).parents:
            names.add(parent.as_posix())
    return names


def _files_of_a_damaged_bundle(folder: Path) -> set[str]:
    """The files that have one of Inlay's own names, or that the remains of the manifest still list."""
    if not (folder / MANIFEST).is_file():
        return set()
    with (folder / MANIFEST).open("rb") as file:
        remains = file.read(MAX_TEXT_BYTES)
    names = set()
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        start_of_its_record = f"{json.dumps(name)}: {{".encode()
        if is_bundles_name(name) or start_of_its_record in remains:
            names.add(name)
    return names
