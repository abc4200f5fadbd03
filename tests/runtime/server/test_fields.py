"""Every field that the `openai` package can send is followed, or changes nothing, or is refused."""

import json
from dataclasses import dataclass

import pytest

from tests.support.answers import AS_A_PLACE, PLACE
from tests.support.crowd import as_json, as_upload, audio, chat, responses, types


@dataclass
class Followed:
    """With this value the answer is another, in a request that also has the fields `beside`."""

    value: object
    beside: dict | None = None


class Harmless(Followed):
    """With this value the answer is the same."""


class Refused(Followed):
    """With this value the error names the field."""


HOT = {"temperature": 2, "seed": 1}
STREAMED = {"stream": True}
TIME = {"name": "time"}
OF_ANY_ANSWER = {
    "model": Harmless("bundle"),
    "user": Harmless("someone"),
    "stream": Followed(True),
    "temperature": Followed(2, {"seed": 1}),
    "top_p": Followed(0.01, HOT),
}
OF_A_COMPLETION = OF_ANY_ANSWER | {
    "max_tokens": Followed(2),
    "frequency_penalty": Followed(-2),
    "presence_penalty": Followed(-2),
    "logit_bias": Followed({"97": 100}),
    "seed": Followed(2, HOT),
    "stop": Followed("a", {"logit_bias": {"97": 100}}),
    "stream_options": Followed({"include_usage": True}, STREAMED),
    "n": Refused(2),
}
OF_A_CHAT = {
    "metadata": Harmless({"a": "b"}),
    "store": Harmless(True),
    "service_tier": Harmless("flex"),
    "safety_identifier": Harmless("a"),
    "prompt_cache_key": Harmless("a"),
    "prompt_cache_retention": Harmless("24h"),
    "prompt_cache_options": Harmless({"mode": "explicit", "ttl": "30m"}),
    "top_logprobs": Followed(2),
    "moderation": Refused({"model": "a"}),
    # The random model makes no calls of its own, so other tests show that this is followed.
    "parallel_tool_calls": Harmless(False),
}
LONG_CHAT = [{"role": role, "content": "a" * 300} for role in ("user", "assistant", "user")]
CHAT_TOOLS = [{"type": "function", "function": TIME}]
RESPONSE_TOOLS = [{"type": "function", **TIME}]
CHAT = {
    **OF_A_COMPLETION,
    **OF_A_CHAT,
    "messages": Followed([{"role": "user", "content": "other"}]),
    "max_completion_tokens": Followed(2),
    "logprobs": Followed(True),
    "response_format": Followed(AS_A_PLACE),
    "tools": Followed(CHAT_TOOLS),
    "tool_choice": Followed("required", {"tools": CHAT_TOOLS}),
    "reasoning_effort": Followed("medium"),
    "verbosity": Followed("low"),
    "prediction": Harmless({"type": "content", "content": "a"}),
    "audio": Refused({"format": "wav", "voice": "alloy"}),
    "modalities": Refused(["text", "audio"]),
    "functions": Refused([TIME]),
    "function_call": Refused(TIME),
    "web_search_options": Refused({}),
}
COMPLETION = {
    **OF_A_COMPLETION,
    "prompt": Followed("other"),
    "logprobs": Followed(0),
    "best_of": Refused(2),
    "echo": Refused(True),
    "suffix": Refused("a"),
}
RESPONSE = {
    **OF_ANY_ANSWER,
    **OF_A_CHAT,
    "input": Followed("other"),
    "instructions": Followed("Be kind."),
    "max_output_tokens": Followed(2),
    "include": Followed(["message.output_text.logprobs"]),
    "text": Followed({"format": {"type": "json_schema", "name": "place", "schema": PLACE}}),
    "tools": Followed(RESPONSE_TOOLS),
    "tool_choice": Followed("required", {"tools": RESPONSE_TOOLS}),
    "reasoning": Followed({"effort": "medium"}),
    "truncation": Followed(
        "auto", {"input": LONG_CHAT, "max_output_tokens": 200, "stop": "a", "logit_bias": {"97": 100}}
    ),
    "stream_options": Harmless({"include_obfuscation": False}, STREAMED),
    "storage_routing": Harmless({"routing_key": "a"}),
    "access_programs": Refused({"cyber": "standard"}),
    "background": Refused(True),
    "background_options": Refused({"completion_window": "2h"}),
    "context_management": Refused([{"type": "compaction"}]),
    "conversation": Refused("conv_1"),
    "previous_response_id": Refused("resp_1"),
    "prompt": Refused({"id": "pmpt_1"}),
    "image": Refused({"context_compression": "enabled"}),
    "max_tool_calls": Refused(1),
}
EMBEDDING = {
    "model": Harmless("embedder"),
    "user": Harmless("someone"),
    "input": Followed("river"),
    "dimensions": Followed(3),
    "encoding_format": Followed("base64"),
}
TRANSCRIPTION = {
    "model": Harmless("ears"),
    "language": Followed("de", {"language": "en"}),
    "prompt": Followed("some names"),
    "response_format": Followed("json"),
    "stream": Followed("true", {"response_format": "json"}),
    "temperature": Refused(0.5),
    "chunking_strategy[type]": Refused("server_vad"),
    "include[]": Refused("logprobs"),
    "keywords[]": Refused("Inlay"),
    "languages[]": Refused("de"),
    "known_speaker_names[]": Refused("a"),
    "known_speaker_references[]": Refused("a"),
    "timestamp_granularities[]": Refused("word"),
}


def check(fields, parameters, answer):
    """`parameters` is the package's type for a request that does not stream."""
    assert {name.partition("[")[0] for name in fields} == parameters.__annotations__.keys() - {"file"}
    for name, field in fields.items():
        beside = field.beside or {}
        status, changed = answer(beside | {name: field.value})
        if isinstance(field, Refused):
            assert status == 400, name
            assert json.loads(changed)["error"]["param"] == name.removesuffix("[]")
        else:
            assert status == 200, (name, changed)
            assert (answer(beside) == (200, changed)) == isinstance(field, Harmless), name


def asking(port, path, **plain):
    return lambda fields: as_json(path, **plain | fields).answer(port)


def test_of_a_chat(application):
    answer = asking(application, "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], max_tokens=12)
    check(CHAT, chat.completion_create_params.CompletionCreateParamsNonStreaming, answer)


def test_of_a_completion(application):
    answer = asking(application, "/v1/completions", prompt="hi", max_tokens=12)
    check(COMPLETION, types.completion_create_params.CompletionCreateParamsNonStreaming, answer)


def test_of_a_response(application):
    ask = asking(application, "/v1/responses", input="hi", max_output_tokens=12)

    def answer(fields):
        """A response repeats its request, which shows nothing."""
        status, documents = ask(fields)
        if status != 200:
            return status, documents
        response = documents[-1].get("response", documents[-1])
        return status, (len(documents), response["output"], response["usage"])

    check(RESPONSE, responses.response_create_params.ResponseCreateParamsNonStreaming, answer)


def test_of_an_embedding(application):
    check(EMBEDDING, types.EmbeddingCreateParams, asking(application, "/v1/embeddings", input="film"))


def test_of_a_transcription(application, sound):
    def answer(fields):
        return as_upload(sound, **{"response_format": "verbose_json"} | fields).answer(application)

    check(TRANSCRIPTION, audio.transcription_create_params.TranscriptionCreateParamsNonStreaming, answer)
    assert answer({"chunking_strategy": "auto", "timestamp_granularities[]": "segment"}) == answer({})
    assert answer({"stream": "true"})[0] == answer({"hotwords": "Inlay"})[0] == 400


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": "a", "refusal": "No."},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]},
        {"role": "user", "content": [{"type": "text", "text": "a", "weight": 2}]},
    ],
    ids=["a refusal", "sound", "a part's field"],
)
def test_of_a_message(application, message):
    status, reply = as_json("/v1/chat/completions", messages=[message], max_tokens=1).answer(application)
    assert (status, json.loads(reply)["error"]["param"]) == (400, "messages")
