"""From messages and tools to tokens, and from tokens back to thinking, text and calls."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inlay
from inlay import InputError
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.answer_parts import AnswerForm
from inlay.tasklib.chat.call_formats import BARE, BY_SIGN, TAGGED
from inlay.tasklib.chat.prompts import PromptEncoder, PromptTooLongError
from tests.support import chat_templates, tiny
from tests.support.chat_templates import STYLES, tokens_of
from tests.support.folders import edit_json
from tests.support.language_models import build
from tests.support.places import SHARED

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 8}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is it < 0 °C?", "parameters": CITY}}]
CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
CHAT = [
    {"role": "system", "content": "Be brief [if 1 < 2]."},
    {"role": "user", "content": "Cold?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "-3", "tool_call_id": CALL["id"]},
    {"role": "assistant", "content": "<think>Below zero.</think>Yes."},
    {"role": "user", "content": "Thanks"},
]
CASES = SHARED / "cases/more"


def transformers_tokens(folder, messages, **options):
    library = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    return library.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("style", ["tagged", "bare", "listed"])
def test_prompts_equal_those_of_transformers(style, tmp_path):
    folder = chat_templates.write(tmp_path, STYLES[style])
    as_sent = json.loads(json.dumps(CHAT))
    as_sent[2]["content"] = None
    as_sent[2]["tool_calls"][0]["function"]["arguments"] = '{"city":"Z\\u00fcrich"}'
    assert tokens_of(folder, as_sent, tools=TOOLS) == transformers_tokens(folder, CHAT, tools=TOOLS)
    quiet = {"enable_thinking": False}
    assert tokens_of(folder, CHAT[:2], chat_template_kwargs=quiet) == transformers_tokens(folder, CHAT[:2], **quiet)


@pytest.mark.parametrize("style", ["drops calls", "knows no tools"])
def test_what_a_template_would_drop_is_still_shown(style, tmp_path):
    folder = chat_templates.write(tmp_path, STYLES[style])
    text = Tokenizer.from_bundle(folder).decode(tokens_of(folder, CHAT, tools=TOOLS), with_special=True)
    assert all(text.count(each) == 1 for each in ("Is it < 0 °C?", '{"city": "Zürich"}', "-3"))


def test_calls_that_are_not_json_are_refused(tmp_path):
    with pytest.raises(InputError, match="does not write its tool calls as JSON"):
        tokens_of(chat_templates.write(tmp_path, STYLES["not JSON"]), "hi", tools=TOOLS)


@pytest.fixture(scope="module")
def removing(tmp_path_factory):
    """A template that takes words out of a message, which can leave a marker behind."""
    template = STYLES["tagged"].replace("m.content.split('</think>')[-1]", "m.content.replace('/think', '')")
    return Tokenizer.from_bundle(chat_templates.write(tmp_path_factory.mktemp("removing"), template))


@seeded
@given(
    st.lists(st.sampled_from(["<", "s>", "/", "</s>", "<s>", "<|who|>", "[TOOL_CALLS]", "/think", "é ", "1"])).map(
        "".join
    )
)
def test_no_text_becomes_a_marker(removing, text):
    def asked(words):
        tools = [
            {"type": "function", "function": {"name": "a", "parameters": {"properties": {words: {"title": words}}}}}
        ]
        return (
            PromptEncoder(removing, 264, 4096).question([{"role": "user", "content": words}], {"tools": tools}).tokens
        )

    assert [token for token in asked(text) if token > 255] == [token for token in asked("") if token > 255]
    assert f"user:{text.replace('/think', '')}</s>" in removing.decode(asked(text), with_special=True)


def test_a_cut_marker_gains_no_space_where_the_tokenizer_puts_one_before_a_text(tmp_path):
    spaced = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False, "use_regex": True}
    assert b"a</s>b" in bytes(
        t for t in tokens_of(tiny.write_tokenizer(tmp_path, pre_tokenizer=spaced), "a</s>b") if t < 256
    )


def test_a_stream_keeps_its_first_space_after_any_prompt(tmp_path):
    vocab = {text: number for number, text in enumerate(["a", "▁au", "▁café", "<0xC3>", "<0xA9>", "<0xFF>"])}
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    decoder = {"type": "Sequence", "decoders": [*steps, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    tokenizer = Tokenizer.from_bundle(
        tiny.write_tokenizer(tmp_path, model=model, decoder=decoder, pre_tokenizer=None, added_tokens=[])
    )
    assert ["".join(tokenizer.stream([1], after)) for after in ([2], [3, 4], [3], [])] == [" au", " au", " au", "au"]
    assert "".join(tokenizer.stream([3, 4, 5, 1, 3], [0])) == "é\ufffd au\ufffd"


def test_tokens_that_only_the_settings_list(tmp_path):
    folder = tiny.write_tokenizer(tmp_path)
    listed = {"added_tokens_decoder": {"258": {"content": "<|turn|>", "special": True, "normalized": False}}}
    edit_json(folder / "tokenizer_config.json", lambda each: each.update(listed, chat_template="<|turn|>a</s>"))
    (folder / "config.json").write_text("{}")
    tokenizer = Tokenizer.from_model(folder)
    tokens = list(PromptEncoder(tokenizer, 264, 4096).question(CHAT[:2], {}).tokens)
    assert tokens == transformers_tokens(folder, CHAT[:2]) == [258, ord("a"), tiny.EOS]
    assert "<|turn|>" in tokenizer.files()["tokenizer.json"].decode()


@pytest.mark.slow
def test_a_token_with_no_embedding_is_a_warning_until_a_prompt_has_it(tmp_path):
    model = chat_templates.write(tiny.write_model(tmp_path / "model", tiny.config(vocab_size=263)), tiny.TEMPLATE)
    result = build(model, tmp_path / "bundle", backend="gpu")
    assert "no embedding for the tokenizer's <|who|>" in result.warnings[0]
    with inlay.Session(result.output) as session:
        assert "".join(session.generate("hi", max_tokens=9, response_format={"type": "json_object"})).startswith("{")
        with pytest.raises(InputError, match="has no embedding"):
            session.complete("<|who|>")


@pytest.mark.slow
@pytest.mark.skipif(not CASES.is_dir(), reason="the cases are not beside the checkout")
@pytest.mark.parametrize("case", ["tokens_in_settings", "spare_pad_token"])
def test_the_cases_of_tokenizers(case, tmp_path):
    with inlay.Session(build(CASES / case, tmp_path / "bundle", backend="gpu").output) as session:
        assert list(session.generate(CHAT[:2]).prompt_tokens) == transformers_tokens(CASES / case, CHAT[:2])


def test_the_oldest_turns_make_room_and_the_system_message_stays(tmp_path):
    folder = chat_templates.write(tmp_path, STYLES["tagged"])
    whole, last = tokens_of(folder, CHAT), tokens_of(folder, [CHAT[0], CHAT[-1]])
    assert tokens_of(folder, CHAT, len(whole) + 5, truncation="auto", max_tokens=5) == whole
    assert tokens_of(folder, CHAT, len(whole) + 4, truncation="auto", max_tokens=5) == last
    assert tokens_of(folder, CHAT, len(last), truncation="auto") == last
    with pytest.raises(PromptTooLongError):
        tokens_of(folder, CHAT, len(last) - 1, truncation="auto")


WRITTEN = TAGGED.written([CALL])
ANSWERS = [
    (AnswerForm(), " <think>a</think> b ", ("", " <think>a</think> b ", 0)),
    (AnswerForm(True), "\n<think>\na < b\n</think>\n\nSo <think>.", ("a < b", "So <think>.", 0)),
    (AnswerForm(True), " <thin air>", ("", " <thin air>", 0)),
    (AnswerForm(True), "<think>cut off </th", ("cut off </th", "", 0)),
    (AnswerForm(True, True), "a\n</think>b", ("a", "b", 0)),
    (
        AnswerForm(True, False, TAGGED, ["weather"]),
        f"<think>{WRITTEN}</think>Ok.\n{WRITTEN}\n{WRITTEN}",
        (WRITTEN, "Ok.", 2),
    ),
    (AnswerForm(False, False, TAGGED, ["other"]), WRITTEN, ("", WRITTEN, 0)),
    (AnswerForm(False, False, TAGGED, ["weather"]), WRITTEN[:30], ("", WRITTEN[:30], 0)),
    (AnswerForm(False, False, BARE, ["weather"]), BARE.written([CALL]), ("", "", 1)),
    (AnswerForm(False, False, BARE, ["weather"]), '{"name": 1} ', ("", '{"name": 1} ', 0)),
    *(
        (AnswerForm(False, False, each, ["weather"]), each.written([CALL] * 2), ("", "", 2))
        for each in BY_SIGN.values()
    ),
]


@seeded
@given(st.sampled_from(ANSWERS), st.sets(st.integers(1, 250), max_size=120))
def test_an_answers_parts_do_not_depend_on_its_pieces(answer, cuts):
    form, text, expected = answer
    edges = [0, *sorted(cuts), 10_000]
    parts = list(form.parts(filter(None, map(text.__getitem__, map(slice, edges, edges[1:])))))
    calls = [call for part in parts for call in part.calls]
    assert ("".join(part.reasoning for part in parts), "".join(part.text for part in parts), len(calls)) == expected
    assert all(json.loads(call["function"]["arguments"]) == {"city": "Zürich"} for call in calls)
