"""Keep the paths of the user's machine out of an export."""

import sys
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from inlay.bundle.manifest import Manifest, Origin, StoredJudgement, Verification

_PATHS_IN_A_RECIPE = ("model", "adapter", "calibration")


def without_local_paths(manifest: Manifest) -> Manifest:
    """Each path becomes its last name."""
    components = {}
    for name, component in manifest.components.items():
        components[name] = component.changed(source=_anonymous(component.source))

    recipe = dict(manifest.recipe)
    for key in recipe.keys() & _PATHS_IN_A_RECIPE:
        recipe[key] = _last_name(recipe[key])

    faults = []
    for fault in manifest.faults:
        faults.append(fault.changed(judgement=_without_folders(fault.judgement, manifest)))

    return manifest.changed(
        source=_anonymous(manifest.source),
        components=components,
        recipe=recipe,
        calibration=manifest.calibration.changed(file=_last_name(manifest.calibration.file)),
        verified=tuple(_anonymous_record(record) for record in manifest.verified),
        judgement=_without_folders(manifest.judgement, manifest),
        findings=tuple(_without_folders(finding, manifest) for finding in manifest.findings),
        faults=tuple(faults),
    )


def has_local_paths(manifest: Manifest) -> bool:
    return without_local_paths(manifest).recipe != manifest.recipe


def _anonymous_record(record: Verification) -> Verification:
    fields = {"reference": _anonymous(record.reference)}
    for key, value in record:
        if isinstance(value, str):
            fields[key] = _last_name(value)
    return record.changed(**fields)


def _without_folders(judgement: StoredJudgement, manifest: Manifest) -> StoredJudgement:
    """A reason may quote a library's error, which names the model's files, a photo, or the library's own."""
    paths = [sys.prefix, str(Path.home())]
    for key in _PATHS_IN_A_RECIPE:
        given = manifest.recipe.get(key) or ()
        if isinstance(given, str):
            paths.append(given)
        else:
            paths += given

    reason = judgement.reason
    for path in sorted(paths, key=len, reverse=True):
        name = _last_name(path)
        if name:  # The root has none.
            reason = reason.replace(path, name)
    return judgement.changed(reason=reason)


def _anonymous(origin: Origin) -> Origin:
    return origin.changed(name=_last_name(origin.name))


def _last_name(value: Any) -> Any:
    """Of an absolute path, or of each in a list. Any other value stays as it is."""
    if isinstance(value, list | tuple):
        return [_last_name(item) for item in value]
    if isinstance(value, str):
        # The bundle may have been built on another system than this.
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return path.name
    return value
