"""Keep the paths of the user's machine out of an export, and on that machine, for `verify` to find the model."""

import contextlib
import hashlib
import sys
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from inlay import cache
from inlay.bundle.folder import Bundle
from inlay.bundle.manifest import Manifest, Origin, StoredJudgement, Verification
from inlay.errors import InputError
from inlay.files import json_bytes, read_json_object, written_whole

_PATHS_IN_A_RECIPE = ("model", "adapter", "calibration")


def without_local_paths(manifest: Manifest) -> Manifest:
    """Each path becomes its last name."""
    components = manifest.components.items()
    shortened = manifest.changed(
        source=_anonymous(manifest.source),
        components={name: each.changed(source=_anonymous(each.source)) for name, each in components},
        recipe={key: _short(value) if key in _PATHS_IN_A_RECIPE else value for key, value in manifest.recipe.items()},
        calibration=manifest.calibration.changed(file=_short(manifest.calibration.file)),
        verified=tuple(map(anonymous_record, manifest.verified)),
        judgement=_without_folders(manifest.judgement, manifest),
        findings=tuple(_without_folders(finding, manifest) for finding in manifest.findings),
        faults=tuple(fault.changed(judgement=_without_folders(fault.judgement, manifest)) for fault in manifest.faults),
    )
    if shortened.recipe != manifest.recipe:
        sources = {name: each.source.name for name, each in components}
        kept = {"recipe": manifest.recipe, "source": manifest.source.name, "components": sources}
        with contextlib.suppress(OSError, InputError):  # `verify` then asks for --reference.
            _kept_at(shortened).parent.mkdir(parents=True, exist_ok=True)
            with written_whole(_kept_at(shortened)) as draft:
                draft.write_bytes(json_bytes(kept))
    return shortened


def with_local_paths(bundle: Bundle) -> Bundle:
    """An export as it was before its paths were cut, if that was done on this machine."""
    manifest = bundle.manifest
    try:
        kept = read_json_object(_kept_at(manifest))
    except InputError:
        return bundle
    components = {
        name: each.changed(source=each.source.changed(name=kept["components"][name]))
        for name, each in manifest.components.items()
    }
    source = manifest.source.changed(name=kept["source"])
    return Bundle(bundle.folder, manifest.changed(recipe=kept["recipe"], source=source, components=components))


def anonymous_record(record: Verification) -> Verification:
    data = {key: _short(value) for key, value in record if isinstance(value, str)}
    return record.changed(**data, reference=_anonymous(record.reference))


def _without_folders(judgement: StoredJudgement, manifest: Manifest) -> StoredJudgement:
    """A reason may quote a library's error, which names the model's files, a photo, or the library's own."""
    places = [sys.prefix, str(Path.home())]
    for key in _PATHS_IN_A_RECIPE:
        given = manifest.recipe.get(key) or ()
        places += [given] if isinstance(given, str) else given
    reason = judgement.reason
    for place in sorted(places, key=len, reverse=True):
        if short := _short(place):  # The root has no name.
            reason = reason.replace(place, short)
    return judgement.changed(reason=reason)


def _anonymous(origin: Origin) -> Origin:
    return origin.changed(name=_short(origin.name))


def _short(value: Any) -> Any:
    """The bundle may have been built on another system than this."""
    if isinstance(value, list | tuple):
        return list(map(_short, value))
    paths = (kind(value) for kind in (PurePosixPath, PureWindowsPath) if isinstance(value, str))
    return next((path.name for path in paths if path.is_absolute()), value)


def _kept_at(export: Manifest) -> Path:
    sources = {name: each.source.model_dump() for name, each in export.components.items()}
    key = hashlib.sha256(json_bytes([export.recipe, sources, export.calibration.sha256])).hexdigest()[:40]
    return cache.home() / "exports" / f"{key}.json"
