"""Text and JSON are read as editors and shells save them, and what cannot be read is refused with its cause."""

import codecs
import json

import pytest

from inlay import InputError
from inlay.files import MAX_JSON_DEPTH, parse_json, read_text

TEXT = "a café\n日本語 🙂\n"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF8 * 2, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
        (codecs.BOM_UTF32_BE, "utf-32-be"),
    ],
)
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [TEXT, "a", ""])
def test_every_byte_order_mark_and_line_ending(text, mark, encoding, line_ending, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(mark + text.replace("\n", line_ending).encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\nb\n\xe9 c", "line 3 of .* is not UTF-8 text"),
        (codecs.BOM_UTF8 + b"a\nb\n\xe9 c", "line 3 of .* is not UTF-8 text"),
        ("a\nb".encode("utf-16")[:-1], "line 2 of .* is not UTF-16"),
        (b"\x50\0\0\0\0\0\0\0", "binary"),
    ],
)
def test_what_is_not_text_is_refused(content, message, tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(path)


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a": ', "}")])
def test_the_stated_limit_of_nesting_is_the_parsers(opening, closing):
    deepest = opening * MAX_JSON_DEPTH + "1" + closing * MAX_JSON_DEPTH
    assert parse_json(deepest, "it") == json.loads(deepest)
    with pytest.raises(InputError, match=f"it nests deeper than the limit of {MAX_JSON_DEPTH} levels"):
        parse_json(opening + deepest + closing, "it")


def test_json_is_read_as_python_writes_it():
    document = {"numbers": [10**30, 0.1, 1e-5, 1.0, float("inf"), float("-inf"), float("nan")], "text": TEXT}
    assert repr(parse_json(json.dumps(document), "it")) == repr(document)


def test_a_file_name_that_is_not_unicode_survives_in_a_document():
    """A manifest holds its model's path, and Python gives each such byte half of a surrogate pair."""
    document = {"name": "mod\udce8le.onnx"}
    assert parse_json(json.dumps(document), "it") == document
