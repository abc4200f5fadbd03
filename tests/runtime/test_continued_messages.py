"""A chat's last message can be continued, and no field of a request is passed over."""

import json

import pytest

import inlay
from inlay import InputError
from inlay.runtime.server.completions.request import ChatRequest
from inlay.runtime.server.errors import ApiError
from inlay.runtime.server.requests import parse_request
from tests.support import chat_templates, tiny
from tests.support.answers import AS_A_PLACE, PLACE, finished, jsonschema
from tests.support.chat_templates import STYLES, tokens_of
from tests.support.clients import post

QUESTION = {"role": "user", "content": "Capital of Norway?"}
TRIMMING = tiny.TEMPLATE.replace("message['content']", "message['content'] | trim")
WITH_THINKING = tiny.TEMPLATE.replace(
    "{{ message['content']", "{{ message.thinking }}{{ message.reasoning_content }}{{ message['content']"
)


def begun(text, **more):
    return [QUESTION, {"role": "assistant", "content": text, **more}]


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("template", [STYLES["tagged"], TRIMMING, WITH_THINKING], ids=["plain", "trims", "thinks"])
def test_the_prompts_are_those_of_transformers(template, tmp_path):
    folder = chat_templates.write(tmp_path, template)
    library = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    for messages in (begun("It is"), begun("It is \n"), begun(""), begun("It", reasoning="Hm."), [QUESTION]):
        for options in ({"continue_final_message": True}, {"add_generation_prompt": False}):
            expected = library.apply_chat_template(messages, return_dict=False, **options)
            assert tokens_of(folder, messages, **options) == expected, (messages, options)


def test_a_continued_message_ends_no_turn_by_its_text(tmp_path):
    tokens = tokens_of(tiny.write_tokenizer(tmp_path), begun("a</s>"), continue_final_message=True)
    assert tokens[-6:] == list(b":a</s>")


def test_the_answer_goes_on_in_the_thinking_or_after_it(session, wishing):
    wishing(" then.</think>Oslo")
    answer = finished(session.generate(begun("<think>Norway,"), continue_final_message=True))
    assert (answer.reasoning, answer.text) == (" then.", "Oslo")
    wishing(" Oslo")
    assert finished(session.generate(begun("It is"), continue_final_message=True)).text == " Oslo"


def test_what_cannot_be_continued_is_refused(session):
    for options in ({"add_generation_prompt": True}, {"response_format": AS_A_PLACE}):
        with pytest.raises(InputError, match="continue_final_message"):
            session.generate(begun("It is"), continue_final_message=True, **options)
    with pytest.raises(InputError, match="for chats"):
        session.complete("It is", continue_final_message=True)
    with pytest.raises(InputError, match="a conversation opens a new answer"):
        session.conversation().generate("It is", continue_final_message=True)


@pytest.mark.slow
def test_the_chat_route_continues_the_last_message(port, tmp_path):
    folder = chat_templates.write(tmp_path, STYLES["tagged"])
    for options in ({"continue_final_message": True}, {"add_generation_prompt": False}, {}):
        _, reply = post(port, {"messages": begun("It is"), "max_tokens": 1, **options})
        assert reply["usage"]["prompt_tokens"] == len(tokens_of(folder, begun("It is"), **options))


def parsed(**fields):
    return parse_request(json.dumps({"messages": [QUESTION], **fields}).encode(), ChatRequest)


@pytest.mark.parametrize(
    "field",
    [
        {"chat_template": "{{ 1 }}"},
        {"documents": [{"text": "a"}]},
        {"think": False},
        {"skip_special_tokens": False},
        {"reasoning_budget": 0},
        {"web_search_options": {"search_context_size": "low"}},
        {"messages": begun("It is", prefix=True)},
    ],
    ids=str,
)
def test_a_field_that_is_not_followed_is_refused(field):
    with pytest.raises(ApiError, match="is not supported") as refusal:
        parsed(**field)
    assert refusal.value.document["error"]["param"] == next(iter(field))


def test_fields_that_ask_for_nothing_are_taken_and_a_messages_own_reach_the_template():
    assert parsed(model="any", user="me", n=1, store=True, documents=None, functions=[]) == parsed(model="any")
    assert parsed(messages=begun("a", reasoning="Hm.")).messages[1].plain()["reasoning"] == "Hm."


@pytest.mark.slow
def test_a_strict_tool_holds_a_call_that_has_no_opening_mark(bundle_of, wishing):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": PLACE, "strict": True}}]
    with inlay.Session(bundle_of("bare")) as bare:
        wishing(' {"name": "weather", "parameters": {"town": 5}}')
        (call,) = finished(bare.generate("Cold?", tools=tools)).tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), PLACE)
        wishing("Yes, {very}.")
        assert finished(bare.generate("Cold?", tools=tools)).text == "Yes, {very}."
