"""Files of texts, as people save them."""

import pytest

from inlay import InputError
from inlay.load.samples.text_items import read_texts

ONE, EITHER, TWO = range(1, 2), range(1, 3), range(2, 3)
TEXTS = [("a café, open",), ('the "film"',)]
PAIRS = [("a", "b c"), ("d", "e")]


def read(folder, name, content, counts):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_texts(folder / name, counts)


@pytest.mark.parametrize("counts", [ONE, EITHER])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", ' a café, open \r\n\r\n\ufeffthe "film"'),
        ("a.jsonl", '{"id": 0, "text": "a caf\\u00e9, open"}\n\n"the \\"film\\""\n'),
        ("a.txt", '{"text": "a café, open"}\n{"text": "the \\"film\\""}'),
        ("a.json", '{"Text": "a café, open"}\n{"Text": "the \\"film\\""}'),
        ("a.JSON", '[\n"a café, open",\n"the \\"film\\""\n]'.encode("utf-16")),
        ("a.json", '{"version": 1, "rows": [{"sentence": "a café, open"}, {"sentence": "the \\"film\\""}]}'),
        ("a.csv", '\ufeffid,text,label\r\n1,"a café, open",x\r\n,,\r\n2,"the ""film""",y\r\n'),
        ("a.csv", 'sep=;\nID; Text ;\n1;a café, open;\nID; Text ;\n2;the "film";'),
        ("a.csv", '"a café, open"\nthe "film"'),
        ("a.tsv", 'Reviews\n\nsentence\tlabel\na café, open\t1\nthe "film"\t0'),
    ],
)
def test_the_texts_of_each_kind_of_file(name, content, counts, tmp_path):
    assert read(tmp_path, name, content, counts) == TEXTS


@pytest.mark.parametrize("counts", [EITHER, TWO])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "a\tb c\nd\te\n"),
        ("a.txt", "a \t\t b c\nd\te\t\n"),
        ("a.tsv", "label\thypothesis\tpremise\n1\tb c\ta\n0\te\td"),
        ("a.csv", "query,text\na,b c\nd,e"),
        ("a.jsonl", '["a", "b c"]\n{"text": "d", "text_pair": "e"}'),
        ("a.json", '[["a", "b c"], {"query": "d", "passage": "e", "score": 1}]'),
    ],
)
def test_pairs(name, content, counts, tmp_path):
    assert read(tmp_path, name, content, counts) == PAIRS


def test_an_empty_text_keeps_its_place_among_the_others(tmp_path):
    assert (
        read(tmp_path, "a.json", '["", "b"]', ONE)
        == read(tmp_path, "a.csv", "id,text\n1,\n2,b", ONE)
        == [("",), ("b",)]
    )


def test_texts_that_only_look_like_more(tmp_path):
    assert read(tmp_path, "a.txt", "[1] a\tb\n{c}\ntext", ONE) == [("[1] a\tb",), ("{c}",), ("text",)]
    assert read(tmp_path, "a.txt", "question\nis it\tso", EITHER) == [("question",), ("is it", "so")]
    assert read(tmp_path, "a.tsv", '"Yes," he said\tb', TWO) == [('"Yes," he said', "b")]
    assert read(tmp_path, "a.tsv", "question\twhat is one\nd\te", TWO) == [("question", "what is one"), ("d", "e")]
    assert read(tmp_path, "a.csv", 'text\n"two\nlines"', ONE) == [("two\nlines",)]


@pytest.mark.parametrize(
    ("name", "content", "counts", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', ONE, "line 2 .* not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"review": "b"}', ONE, 'line 2 .* names "review".*\n.*"text"'),
        ("a.jsonl", '{"text": null}', ONE, "is not a text"),
        ("a.json", '[{"query": "a", "passage": "b"}]', ONE, 'could mean "passage" or "query"'),
        ("a.json", '["a", "b", "c"]', TWO, "item 1 .* not a pair"),
        ("a.csv", "review,stars\ngood,five", EITHER, "2 columns, and no header"),
        ("a.csv", "id,text\n1,a, b", ONE, "line 2 .* 3 columns, and its header has 2"),
        ("a.csv", 'text\n"a', ONE, "cannot be read as a table"),
        ("a.csv", "text,text\na,b", ONE, "twice"),
        ("a.tsv", "good\t1\nbad\t0", EITHER, "only numbers"),
        ("a.tsv", "Title\na\tb", EITHER, "lines 1 and 2 .* different numbers"),
        ("a.tsv", "a\tb", ONE, "2 columns"),
        ("a.tsv", "a\tb\nc", TWO, "line 2 .* has no tab"),
    ],
)
def test_a_file_that_does_not_say_which_its_texts_are_is_refused(name, content, counts, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content, counts)
