"""Read the texts of a file: plain lines, a table (CSV or TSV), JSON or JSON Lines. An item is one text or a pair."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from inlay.errors import InputError
from inlay.files import parse_json, read_text

Texts = tuple[str, ...]

_TEXT_FIELDS = ("text", "sentence", "content", "input", "passage", "document", "query", "question", "prompt", "body")
_PAIR_FIELDS = (
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    *itertools.product(("query", "question"), ("passage", "document", "context", "answer", "sentence", "text")),
)
_FIELDS = frozenset(_TEXT_FIELDS).union(*_PAIR_FIELDS)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*(\[\s*)?"[^"\n]*"\s*[,\]]')
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_MOST_TITLE_ROWS = 10
_ITEM_NAMES = {1: "a text", 2: "a pair of texts"}


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


def read_texts(path: Path, counts: range = range(1, 2)) -> list[Texts]:
    """Each item has as many texts as `counts` allows. The file's ending says what kind of file it is."""
    # Joining files leaves their byte-order marks at the starts of lines.
    content = read_text(path).replace("\n\ufeff", "\n")
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(content):
        items = [_of_json(value, where, counts) for where, value in _json_values(content, path)]
    elif suffix in (".csv", ".tsv"):
        items = _of_table(content, path, counts)
    elif 2 in counts:
        items = _without_header(_tabbed_lines(content), path, counts, may_be_pairs=True)
    else:
        items = [(line,) for _, line in _filled_lines(content)]
    return [_stripped(texts) for texts in items]


def _stripped(texts: Texts) -> Texts:
    return tuple(text.strip() for text in texts)


def _filled_lines(content: str) -> list[tuple[int, str]]:
    """The lines that are not blank, each with its number."""
    lines = []
    for number, line in enumerate(content.split("\n"), start=1):
        if line.strip():
            lines.append((number, line))
    return lines


def _chosen_fields(names: Collection[str], where: str, counts: range) -> Texts:
    """Which of a header's or an object's names hold the item."""
    found: list[Texts] = []
    if 2 in counts:
        for first, second in _PAIR_FIELDS:
            if first in names and second in names:
                found.append((first, second))
    if not found and 1 in counts:
        found = [(name,) for name in _TEXT_FIELDS if name in names]
    if len(found) == 1:
        return found[0]
    if found:
        choices = " or ".join(f'"{" with ".join(fields)}"' for fields in found)
        raise InputError(f"{where} could mean {choices}.", "keep only the one that the model should read")
    listed = ", ".join(f'"{name}"' for name in list(names)[:8]) or "nothing"
    raise InputError(f"{where} names {listed}, which does not say what the model should read.", _naming_advice(counts))


def _naming_advice(counts: range) -> str:
    if 2 not in counts:
        return 'name the text\'s column or field "text"'
    if 1 not in counts:
        return 'name the two columns or fields "query" and "passage"'
    return 'name the text\'s column or field "text", and that of a pair\'s second text "text_pair"'


def _field_name(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _field_names(cells: Sequence[str]) -> list[str]:
    return [_field_name(cell) for cell in cells]


def _json_values(content: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Each value that is an item, with its place."""
    lines = _filled_lines(content)
    is_named_json_lines = path.suffix.lower() in (".jsonl", ".ndjson")
    has_one_a_line = len(lines) > 1 and _is_json(lines[0][1])
    if not lines or has_one_a_line or (is_named_json_lines and not _is_json(content)):
        for number, line in lines:
            where = f"line {number} of {path}"
            yield where, parse_json(line, where)
        return

    document = parse_json(content, str(path))
    if isinstance(document, dict):
        values = _items_of_object(document)
    elif not isinstance(document, list) or (is_named_json_lines and _is_pair(document)):
        values = [document]
    else:
        values = document
    for number, value in enumerate(values, start=1):
        yield f"item {number} of {path}", value


def _items_of_object(document: dict[str, Any]) -> list[Any]:
    """An object is one item, unless it has no text of its own and holds one list."""
    lists = []
    for key, value in document.items():
        if isinstance(value, str) and _field_name(key) in _FIELDS:
            return [document]
        if isinstance(value, list):
            lists.append(value)
    if len(lists) == 1:
        return lists[0]
    return [document]


def _is_json(text: str) -> bool:
    try:
        parse_json(text, "it")
    except InputError:
        return False
    return True


def _is_pair(value: Sequence[object]) -> bool:
    return len(value) == 2 and all(isinstance(text, str) for text in value)


def _of_json(value: Any, where: str, counts: range) -> Texts:
    if isinstance(value, dict):
        fields = {_field_name(key): field for key, field in value.items()}
        texts = [fields[name] for name in _chosen_fields(fields, where, counts)]
    elif isinstance(value, list):
        texts = value
    else:
        texts = [value]
    if len(texts) not in counts or not all(isinstance(text, str) for text in texts):
        wanted = " or ".join(_ITEM_NAMES[count] for count in counts)
        raise InputError(f"{where} is not {wanted}.", "write a text as a string, and a pair as a list of two")
    return tuple(texts)


def _tabbed_lines(content: str) -> list[_Row]:
    rows = []
    for number, line in _filled_lines(content):
        rows.append(_Row(number, _filled(line.split("\t"))))
    return rows


def _of_table(content: str, path: Path, counts: range) -> list[Texts]:
    if path.suffix.lower() == ".tsv":
        try:
            rows = _csv_rows(content, path, "\t")
        except InputError:  # Spreadsheets quote their cells, and other programs leave a text's quotes as they are.
            rows = [_Row(number, line.split("\t")) for number, line in _filled_lines(content)]
        may_be_pairs = True
    else:
        rows = _csv_rows(content, path, _delimiter(content))
        may_be_pairs = 1 not in counts
    place = _header_place(rows, counts)
    if place is not None:
        return _under_header(rows[place], rows[place + 1 :], path, counts)
    items = _without_header(rows, path, counts, may_be_pairs=may_be_pairs)
    for (number, _), texts in zip(rows, items, strict=True):
        if len(texts) != len(items[0]):
            raise InputError(
                f"lines {rows[0].line_number} and {number} of {path} fill different numbers of columns.",
                "remove any title, and fill any empty cell",
            )
    return items


def _delimiter(content: str) -> str:
    """The one that stands beside a known name in the header, or else a comma."""
    for line in content.split("\n", _MOST_TITLE_ROWS)[:_MOST_TITLE_ROWS]:
        for delimiter in ",;\t|":
            for cell in line.split(delimiter):
                unquoted = cell.strip().strip('"')
                if _field_name(unquoted) in _FIELDS:
                    return delimiter
    return ","


def _csv_rows(content: str, path: Path, delimiter: str) -> list[_Row]:
    reader = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            if _filled(cells):
                rows.append(_Row(reader.line_num, cells))
    except csv.Error as error:
        raise InputError(
            f"line {reader.line_num} of {path} cannot be read as a table's row: {error}.",
            "correct its quotes, or give the texts as JSON Lines",
        ) from None
    return rows


def _header_place(rows: Sequence[_Row], counts: range) -> int | None:
    first_rows = rows[:_MOST_TITLE_ROWS]
    has_several_columns = any(len(_filled(row.cells)) > 1 for row in first_rows)
    for place, row in enumerate(first_rows):
        known_names = _FIELDS.intersection(_field_names(row.cells))
        if len(known_names) >= min(counts):
            return place
        # Only a title, which is one cell above several, can stand before the header.
        if len(_filled(row.cells)) > 1 or not has_several_columns:
            break
    return None


def _without_header(rows: Sequence[_Row], path: Path, counts: range, *, may_be_pairs: bool) -> list[Texts]:
    """`may_be_pairs` says whether two columns are a pair, and not a text and its label."""
    items = []
    for number, cells in rows:
        texts = _filled(cells)
        if len(texts) == 1 and 1 not in counts:
            if may_be_pairs and path.suffix.lower() != ".csv":
                fault = "has no tab"
            else:
                fault = "has one column"
            raise InputError(f"line {number} of {path} {fault}.", "write a query, a tab and a passage on each line")
        if len(texts) not in counts or (len(texts) == 2 and not may_be_pairs):
            raise InputError(
                f"line {number} of {path} has {len(texts)} columns, and no header says which to read.",
                f"in a header, {_naming_advice(counts)}",
            )
        items.append(tuple(texts))
    _refuse_numbers(items, path, counts)
    return items


def _filled(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _refuse_numbers(items: Sequence[Texts], path: Path, counts: range) -> None:
    """Beside a text, a column of numbers holds ids or labels."""
    pairs = [texts for texts in items if len(texts) == 2]
    if not pairs:
        return
    if len(pairs) > 1:  # The first row may be a header of unknown names.
        pairs = pairs[1:]
    for column in (0, 1):
        if all(_NUMBER.fullmatch(pair[column].strip()) for pair in pairs):
            raise InputError(
                f"one of the two columns of {path} holds only numbers, so they are not pairs of texts.",
                f"in a header, {_naming_advice(counts)}",
            )


def _under_header(header: _Row, rows: Sequence[_Row], path: Path, counts: range) -> list[Texts]:
    where = f"the header on line {header.line_number} of {path}"
    names = _field_names(header.cells)
    chosen = _chosen_fields(names, where, counts)
    for name in chosen:
        if names.count(name) > 1:
            raise InputError(f'{where} has "{name}" twice.', "keep only the column that the model should read")
    columns = [names.index(name) for name in chosen]
    items = []
    for number, cells in rows:
        if len(cells) <= max(columns) or _filled(cells[len(names) :]):
            raise InputError(
                f"line {number} of {path} has {len(cells)} columns, and its header has {len(names)}.",
                "put a text that holds the separator between quotes",
            )
        if _field_names(cells) != names:  # Joined files repeat their header.
            items.append(tuple(cells[column] for column in columns))
    return items
