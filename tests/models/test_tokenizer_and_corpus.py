"""The tokenizer, chat templates, and the files that calibration and verification read."""

import codecs
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inlay import InputError, files
from inlay.models.chat import ChatTemplate
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.decoders import corpus
from tests.support import tiny
from tests.support.folders import edit_json

HELLO = [{"role": "user", "content": "hi"}]
PROSE = "Un café, s'il vous plaît.\nAnd a second line, long enough to calibrate on.\n"


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_model(model)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="<\ufffd")))
def test_streamed_pieces_are_whole_characters_that_join_to_the_text(tokenizer, text):
    assert list(tokenizer.stream(tokenizer.encode(text), after=tokenizer.encode("é"))) == list(text)


def test_a_stream_keeps_the_spaces_that_a_decoder_strips_from_the_start(tmp_path):
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    tokenizer = Tokenizer.from_bundle(
        tiny.write_tokenizer(tmp_path, decoder={"type": "Sequence", "decoders": [byte_level, strip]})
    )
    assert "".join(tokenizer.stream(tokenizer.encode(" b c"), after=tokenizer.encode("a"))) == " b c"


def test_truncation_saved_in_a_tokenizer_does_not_cut_prompts(tmp_path):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    assert len(Tokenizer.from_bundle(tiny.write_tokenizer(tmp_path, truncation=truncation)).encode("0123456789")) == 10


def test_the_template_opens_a_chat_and_the_tokenizer_opens_plain_text(tmp_path):
    tiny.write_tokenizer(tmp_path, opens_with_bos=True)
    chat = [tiny.BOS, *b"u:hi", tiny.EOS, tiny.BOS, *b"a:"]
    assert Tokenizer.from_bundle(tmp_path).encode_chat(HELLO, open_answer=True) == chat
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": tiny.TEMPLATE}]
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.update(chat_template=named))
    assert Tokenizer.from_bundle(tmp_path).encode_chat(HELLO, open_answer=True) == chat
    edit_json(tmp_path / "tokenizer_config.json", lambda config: config.pop("chat_template"))
    assert Tokenizer.from_bundle(tmp_path).encode_chat(HELLO, open_answer=True) == [tiny.BOS, *b"hi"]


def test_templates_have_what_transformers_gives_them():
    source = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ strftime_now('%Y') | length }}"
    )
    text = ChatTemplate(source, {"bos_token": "<s>"}).render([{"content": "<é>{{ 1 }}"}] * 2, open_answer=True)
    assert text == '<s>\n{"content": "<é>{{ 1 }}"}4'


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{{ raise_exception('no') }}"]
)
def test_a_template_that_leaves_its_sandbox_or_fails_is_an_error(source):
    with pytest.raises(InputError, match="chat template failed"):
        ChatTemplate(source, {}).render(list(HELLO), open_answer=True)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PROSE.replace("\n", "\r\n").encode(),
        PROSE.encode("utf-16"),
        PROSE.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", PROSE).encode(),
        f"\n{PROSE}\n\n".encode(),
    ],
)
def test_text_as_people_save_it(saved, tokenizer, tmp_path):
    (tmp_path / "a.txt").write_bytes(saved)
    assert corpus.read_plain_text(tmp_path / "a.txt") == PROSE.strip()
    assert corpus.calibration_sequences(tmp_path / "a.txt", tokenizer, 512) == [list(PROSE.strip().encode())]


@pytest.mark.parametrize("name", ["a.jsonl", "A.JSONL", "a.json"])
def test_every_form_of_sample(name, tokenizer, tmp_path):
    samples = [{"text": PROSE, "id": 1}, "bare", {"messages": HELLO}, {"prompt": "q", "completion": "a\u2028b"}]
    lines = "\r\n\r\n".join(json.dumps(sample, ensure_ascii=False) for sample in samples)
    (tmp_path / name).write_bytes((json.dumps(samples) if name == "a.json" else lines).encode())
    texts = [PROSE.strip(), "bare", "<s>u:hi</s><s>a:", "<s>u:q</s><s>a:a\u2028b</s>"]
    assert corpus.calibration_sequences(tmp_path / name, tokenizer, 512) == list(map(tokenizer.encode, texts))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2 of .* is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n\n{"body": "b"}', "line 3 of .* is not a calibration sample"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1 .* chat messages"),
        ("a.jsonl", b'{"text": "\\ud800"}', "not valid Unicode"),
        ("a.jsonl", b"[" * 300 + b"]" * 300, "nests deeper"),
        ("a.txt", b"fine\ncaf\xe9 au lait", "line 2 of .* is not UTF-8"),
        ("a.txt", b"PK\x03\x04\0\0", "binary"),
        ("a.txt", b"", "has 0 tokens"),
    ],
)
def test_a_bad_calibration_file_is_refused_with_its_line(name, content, message, tokenizer, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus.calibration_sequences(tmp_path / name, tokenizer, 512)


def test_limits_on_files_and_calibration(tokenizer, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("word " * 5000)
    sequences = corpus.calibration_sequences(tmp_path / "a.txt", tokenizer, 100)
    assert (max(map(len, sequences)), sum(map(len, sequences))) == (100, corpus.MAX_CALIBRATION_TOKENS)
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(InputError, match="larger than the limit"):
        corpus.read_plain_text(tmp_path / "a.txt")
