"""What the user's labels say of each photo, in the model's own labels."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from inlay.errors import InputError
from inlay.load.samples.sample_files import listed


@dataclass(frozen=True)
class TrueObject:
    """An object in a photo."""

    label: str
    # These are its left, top, right and bottom, as shares of the photo's width and height.
    corners: tuple[float, float, float, float]
    # This is its outline as COCO has it, in the photo's pixels, if the labels give one.
    segmentation: Any = None
    # A crowd is neither to be found nor held against a detector.
    is_crowd: bool = False


@dataclass
class Truth:
    """Each photo is known by its path in the folder of photos. It has one of the three kinds of label."""

    # Any of a photo's labels is right. It has several where the model has several of one name.
    labels: dict[str, Collection[str]] = field(default_factory=dict)
    shapes: dict[str, list[TrueObject]] = field(default_factory=dict)
    # These are image files, with the index of a label for each pixel.
    masks: dict[str, Path] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def photos(self) -> set[str]:
        return {*self.labels, *self.shapes, *self.masks}


class PhotoNames:
    """Finds the photo that a label is for: by its path in the folder, else by its name, else without the suffix."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self._by_key: dict[str, str] = {}
        # The later kinds of key are the more exact, and overrule the earlier.
        for key_of in (_stem, _last_name, _without_suffix, str):
            counts = Counter(key_of(name) for name in names)
            self._by_key |= {_composed(key_of(name)): name for name in names if counts[key_of(name)] == 1}

    def find(self, given: str) -> str | None:
        """The path may start further up than the folder, and may be Windows'."""
        parts = PurePosixPath(_composed(given).strip().replace("\\", "/")).parts
        for start in range(len(parts)):
            name = self._by_key.get("/".join(parts[start:]))
            if name is not None:
                return name
        return None


def _composed(name: str) -> str:
    """macOS spells an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _stem(name: str) -> str:
    return PurePosixPath(name).stem


def _last_name(name: str) -> str:
    return PurePosixPath(name).name


def _without_suffix(name: str) -> str:
    return name.removesuffix(PurePosixPath(name).suffix)


def match_labels(names: Iterable[str], labels: Sequence[str]) -> dict[str, list[str]]:
    """The model's labels for each of the user's names that has any.

    A name is a label, in any case and with underscores for spaces; or one of a label's names between commas, as
    ImageNet has them; or, if no name is either and all are numbers, a label's index.
    """
    by_whole: dict[str, list[str]] = {}
    by_part: dict[str, list[str]] = {}
    for label in labels:
        by_whole.setdefault(_plain(label), []).append(label)
        for part in label.split(","):
            by_part.setdefault(_plain(part), []).append(label)

    names = list(dict.fromkeys(names))
    matched = {}
    for name in names:
        found = by_whole.get(_plain(name)) or by_part.get(_plain(name))
        if name in labels:
            matched[name] = [name]
        elif found:
            matched[name] = found
    if not matched and all(is_index(name) for name in names):
        return {name: [labels[int(float(name))]] for name in names if float(name) < len(labels)}
    return matched


def is_index(name: str) -> bool:
    """pandas writes "3.0" in a column that has an empty cell."""
    return re.fullmatch(r"\d+(\.0*)?", name) is not None


def _plain(name: str) -> str:
    return " ".join(_composed(name).casefold().replace("_", " ").split())


def unknown_labels(names: Iterable[str], matched: Mapping[str, object]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name not in matched]


def lacks_labels(path: Path, unknown: Sequence[str], labels: Sequence[str]) -> InputError:
    return InputError(
        f"{path} has labels that the model lacks: {listed(unknown)}. The model's are {listed(labels)}.",
        'use the model\'s names or their indices, or build with your names as "labels" in a --recipe',
    )
