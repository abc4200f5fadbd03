"""`/v1/responses`, through OpenAI's client and its Agents SDK."""

import json

import pytest

from inlay.errors import VendorError
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.responses.request import ResponseRequest
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.verbs import Generates
from tests.support.agent_sdk import run_agent
from tests.support.answers import PLACE, finished, jsonschema
from tests.support.clients import accepted, client_of, openai, post, serving_here
from tests.support.crowd import as_json, responses

WEATHER = {"type": "function", "name": "weather", "parameters": PLACE, "strict": True}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "unit": "°C"}}\n</tool_call>'


@pytest.fixture(scope="module")
def port(session):
    with serving_here(ServedModel("bundle", session, Generates, parallel=2, waiting=2)) as port:
        yield port


def events_for(port, **fields):
    return as_json("/v1/responses", responses.ResponseStreamEvent, stream=True, **fields).answer(port)[1]


def test_it_is_the_answer_of_the_same_chat(port, session):
    messages = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": "hello"}]
    expected = finished(session.generate(messages, max_tokens=9))
    asked = {"model": "any", "instructions": "Be kind.", "input": "hello", "max_output_tokens": 9}
    reply = accepted(responses.Response, post(port, asked, "/v1/responses")[1])
    assert (reply.output_text, reply.usage.input_tokens) == (expected.text, len(expected.prompt_tokens))
    assert (reply.status, reply.incomplete_details.reason, reply.output[0].status, reply.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
        9,
    )
    events = events_for(port, **asked)
    assert "".join(event.get("delta", "") for event in events) == expected.text
    assert events[-1]["type"] == "response.incomplete"


def test_thinking_text_and_calls_are_items_in_that_order(port, wishing):
    wishing(f"<think>Hm.</think>\nWait.\n{CALL}\n{CALL}")
    asked = {"model": "any", "input": "Cold?", "tools": [WEATHER], "include": ["message.output_text.logprobs"]}
    _, (whole,) = as_json("/v1/responses", responses.Response, **asked).answer(port)
    thinking, message, *calls = whole["output"]
    (text,) = message["content"]
    assert (thinking["content"][0]["text"], text["text"], whole["status"]) == ("Hm.", "Wait.", "completed")
    assert "".join(entry["token"] for entry in text["logprobs"]).strip() == "Wait."
    assert [json.loads(call["arguments"])["city"] for call in calls] == ["Oslo", "Oslo"]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == 4
    assert len(client_of(port).responses.create(**asked, parallel_tool_calls=False).output) == 3

    events = events_for(port, **asked)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["response"]["output"], events[-1]["response"]) == ([], whole)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == whole["output"]
    # The client's helper builds the items from the events, and fails on one that comes out of order.
    with client_of(port).responses.stream(**asked) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert (snapshots[-1], final.output[2].parsed_arguments["unit"]) == ("Wait.", "°C")

    wishing("")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "-3"} for call in final.output[2:]]
    history = [{"role": "user", "content": "Cold?"}, *final.output, *results]
    (last,) = client_of(port).responses.create(**asked | {"input": history}).output
    assert last.content[0].text == ""


def test_the_items_of_one_answer_are_one_message():
    def text(words, kind="text"):
        return {"type": kind, "text": words}

    items = [
        {"role": "developer", "content": "b"},
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_image", "image_url": "data:", "detail": "auto"}],
        },
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": [text("Hm.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "status": "completed", "content": [text("c", "output_text")]},
        {"type": "function_call", "call_id": "1", "name": "time", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [text("noon", "input_text")]},
    ]
    call = {"id": "1", "type": "function", "function": {"name": "time", "arguments": "{}"}}
    assert ResponseRequest.model_validate({"instructions": "a", "input": items}).as_prompt() == [
        {"role": "system", "content": [text("a"), text("\n\n"), text("b")]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]},
        {"role": "assistant", "content": [text("c")], "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [text("noon")]},
    ]


def test_an_answer_is_held_to_its_format_and_to_the_choice_of_a_tool(port):
    create = client_of(port).responses.create
    asked = {"model": "any", "input": "Where?", "reasoning": {"effort": "none"}}
    reply = create(**asked, text={"format": {"type": "json_schema", "name": "place", "schema": PLACE}})
    jsonschema.validate(json.loads(reply.output_text), PLACE)
    assert reply.text.format.schema_ == PLACE
    tools = [WEATHER, {"type": "function", "name": "time"}]
    for name in ("weather", "time"):
        chosen = {"type": "function", "name": name}
        for choice in (chosen, {"type": "allowed_tools", "mode": "required", "tools": [chosen]}):
            assert [call.name for call in create(**asked, tools=tools, tool_choice=choice).output] == [name]


@pytest.mark.parametrize("streams", [False, True])
def test_the_agents_sdk_completes_a_call_with_its_defaults(port, wishing, streams):
    asked_for = []

    def weather(city: str, unit: str) -> str:
        """Give the temperature in a city."""
        asked_for.append((city, unit))
        wishing("It is cold.")
        return "-3"

    wishing(CALL)
    result = run_agent(port, "Cold?", weather, streams=streams)
    assert (asked_for, result.final_output) == ([("Oslo", "°C")], "It is cold.")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, '"input"'),
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": "a"}]}, "no function_call before"),
        ({"input": [{"type": "reasoning", "summary": [], "encrypted_content": "a"}]}, "encrypted"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "data: URL"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [WEATHER | {"defer_loading": True}]}, '"defer_loading" is not supported in "tools"'),
        ({"reasoning": {"effort": "high"}}, "'none' or 'medium'"),
        ({"reasoning": {"summary": "concise"}}, '"summary" is not supported'),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
        ({"input": "a" * 2000, "stream": True}, "tokens long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_follow_is_refused(port, fields, words):
    status, reply = post(port, {"input": "hello", "max_output_tokens": 1, **fields}, "/v1/responses")
    assert status == 400
    assert words in reply["error"]["message"]


def test_no_response_is_stored(port):
    with pytest.raises(openai.NotFoundError, match="stores nothing"):
        client_of(port).responses.retrieve("resp_1")


def test_a_failure_ends_the_stream_with_an_error(port, monkeypatch):
    def fail(*_arguments):
        raise VendorError("the NPU has gone.", "start again")

    monkeypatch.setattr(TokenSequence, "decode", fail)
    assert [event["type"] for event in events_for(port, input="hello")[-2:]] == ["error", "response.failed"]
    with pytest.raises(openai.APIError, match="could not be run"):
        list(client_of(port).responses.create(model="any", input="hello", stream=True))
