"""One label for each photo: a folder for each class, or a CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from inlay.errors import InputError
from inlay.files import read_text
from inlay.tasklib.labelled.truth import PhotoNames, Truth, lacks_labels, match_labels, unknown_labels

_DELIMITERS = ",;\t"
# The first of these that a header has is the column of the labels.
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "class_id", "target")


def from_class_folders(folder: Path, files: Sequence[Path], photos: PhotoNames, labels: Sequence[str]) -> Truth:
    """`files` are the photos in the folder."""
    given = {}
    for file in files:
        relative = PurePosixPath(file.relative_to(folder).as_posix())
        photo = photos.find(str(relative))
        if photo is not None and len(relative.parts) > 1:
            given[photo] = relative.parts[0]

    classes = sorted(set(given.values()))
    if len(classes) == len(labels) and not match_labels(classes, labels):
        # ImageNet's folders are named so, and so are those that a model without names was trained on.
        by_order = dict(zip(classes, labels, strict=True))
        note = f"No folder of {folder.name} is named as a label, so they were taken in their sorted order."
        return Truth(labels={photo: [by_order[name]] for photo, name in given.items()}, notes=[note])
    return _with_the_models_labels(folder, given, labels)


def from_csv(path: Path, photos: PhotoNames, labels: Sequence[str]) -> Truth:
    """A row has a photo and then its label. Under a header, they may be in any columns."""
    rows = _rows(path)
    photo_column = _photo_column(rows, photos)
    if photo_column is None:
        return Truth()
    label_column = 1 if photo_column == 0 else 0
    header = [cell.casefold() for cell in rows[0][1]]
    for name in reversed(_LABEL_COLUMNS):
        if name in header:
            label_column = header.index(name)

    given: dict[str, str] = {}
    for line, row in rows:
        photo = None
        if photo_column < len(row):
            photo = photos.find(row[photo_column])
        if photo is None:
            continue
        if label_column >= len(row) or not row[label_column]:
            raise InputError(f"line {line} of {path} has no label.", "give a photo and its label on each line")
        if given.setdefault(photo, row[label_column]) != row[label_column]:
            raise InputError(f"line {line} of {path} gives {photo} a second label.", "keep one for each photo")
    return _with_the_models_labels(path, given, labels)


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its line."""
    text = read_text(path).lstrip("\n")
    first_line, _, rest = text.partition("\n")
    if first_line.casefold().startswith("sep="):  # Excel reads and writes this line.
        text = f"\n{rest}"
    # A label may have commas in it, and the photo's name before it has none of these.
    delimiter = next((character for character in first_line if character in _DELIMITERS), ",")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(row)]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path} is not CSV: {error}.", "correct it") from None


def _photo_column(rows: Sequence[tuple[int, Sequence[str]]], photos: PhotoNames) -> int | None:
    """The column that names the most photos. A column of numbers may name some by chance, without their suffixes."""
    counts: dict[int, int] = {}
    for _, row in rows:
        for column, cell in enumerate(row):
            if photos.find(cell):
                counts[column] = counts.get(column, 0) + 1 + ("." in cell)
    return max(counts, key=lambda column: counts[column], default=None)


def _with_the_models_labels(path: Path, given: Mapping[str, str], labels: Sequence[str]) -> Truth:
    matched = match_labels(given.values(), labels)
    if unknown := unknown_labels(given.values(), matched):
        raise lacks_labels(path, unknown, labels)
    return Truth(labels={photo: matched[name] for photo, name in given.items()})
