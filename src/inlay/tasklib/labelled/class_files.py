"""One label for each photo: a folder for each class, or a CSV file."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from inlay.errors import InputError
from inlay.files import read_text
from inlay.tasklib.labelled.truth import PhotoNames, Truth, is_index, lacks_labels, match_labels, unknown_labels

_DELIMITERS = ",;\t"
# The first of these that a header has is the column of the labels.
_LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "class_id", "target")


class _Row(NamedTuple):
    line: int
    cells: tuple[str, ...]

    def cell(self, column: int) -> str:
        """A short row's missing cells are empty."""
        return self.cells[column] if column < len(self.cells) else ""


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
    """A row has a photo and its label, in any columns. Rows that name no photo, such as a title, are passed over."""
    text = read_text(path)
    readings = [_rows(text, delimiter, path) for delimiter in _DELIMITERS]
    rows = max(readings, key=lambda rows: _count_rows_of_photos(rows, photos))
    photo_column = _photo_column(rows, photos)
    if photo_column is None:
        return Truth()
    of_photos = {}
    for row in rows:
        photo = photos.find(row.cell(photo_column))
        if photo is not None:
            of_photos[row] = photo
    label_column = _named_column(rows[: rows.index(next(iter(of_photos)))])
    if label_column is None:
        label_column = _unnamed_column(list(of_photos), photo_column, labels, path)

    given: dict[str, str] = {}
    for row, photo in of_photos.items():
        label = row.cell(label_column)
        if not label:
            raise InputError(f"line {row.line} of {path} has no label.", "give a photo and its label on each line")
        if given.setdefault(photo, label) != label:
            raise InputError(f"line {row.line} of {path} gives {photo} a second label.", "keep one for each photo")
    return _with_the_models_labels(path, given, labels)


def _rows(text: str, delimiter: str, path: Path) -> list[_Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [_Row(reader.line_num, tuple(cell.strip() for cell in cells)) for cells in reader]
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} of {path} is not CSV: {error}.", "correct it") from None


def _count_rows_of_photos(rows: Sequence[_Row], photos: PhotoNames) -> int:
    """Only the right delimiter parts a photo's name from the rest of its row."""
    return sum(len(row.cells) > 1 and any(photos.find(cell) for cell in row.cells) for row in rows)


def _photo_column(rows: Sequence[_Row], photos: PhotoNames) -> int | None:
    """The column that names the most photos. A column of numbers may name some by chance, without their suffixes."""
    counts: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row.cells):
            if photos.find(cell):
                counts[column] = counts.get(column, 0) + 1 + ("." in cell)
    return max(counts, key=lambda column: counts[column], default=None)


def _named_column(rows_above: Sequence[_Row]) -> int | None:
    """The column that a header names as the labels. A title may stand above the header, so the last one counts."""
    for row in reversed(rows_above):
        names = [cell.casefold().replace(" ", "_") for cell in row.cells]
        if sum(map(bool, names)) < 2:  # This is a title, which may be "Labels" too.
            continue
        for name in _LABEL_COLUMNS:
            if name in names:
                return names.index(name)
    return None


def _unnamed_column(rows: Sequence[_Row], photo_column: int, labels: Sequence[str], path: Path) -> int:
    """The only other column, or else the first with the model's names. Numbers might be ids, sizes or labels."""
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    others = sorted(filled - {photo_column})
    if len(others) < 2:
        return min(others, default=photo_column + 1)
    for column in others:
        names = [row.cell(column) for row in rows if not is_index(row.cell(column))]
        if match_labels(filter(None, names), labels):
            return column
    raise InputError(
        f"{path} has {len(filled)} columns, and does not say which has the labels.",
        'name that column "label" in a header',
    )


def _with_the_models_labels(path: Path, given: Mapping[str, str], labels: Sequence[str]) -> Truth:
    matched = match_labels(given.values(), labels)
    if unknown := unknown_labels(given.values(), matched):
        raise lacks_labels(path, unknown, labels)
    return Truth(labels={photo: matched[name] for photo, name in given.items()})
