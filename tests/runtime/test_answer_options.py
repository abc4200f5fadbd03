"""Tools, schemas, thinking and the other options of an answer: from Python, and through OpenAI's own client."""

import json
import re

import numpy as np
import pytest

import inlay
from inlay import InputError
from inlay.models.tokenizer import Tokenizer
from inlay.tasklib.chat.prompts import PromptEncoder
from inlay.tasklib.generation.sampling import Sampling
from tests.support import chat_templates
from tests.support.answers import AS_A_PLACE, PLACE, finished, jsonschema
from tests.support.clients import client_of, post
from tests.support.commands import cli

TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
ASKED = {"model": "bundle", "messages": [{"role": "user", "content": "Cold?"}]}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("style", ["tagged", "bare", "listed", "drops calls", "knows no tools"])
def test_a_forced_call_fits_its_schema_in_every_format(style, bundle_of):
    with inlay.Session(bundle_of(style)) as session:
        options = {"tools": TOOLS, "temperature": 1, "chat_template_kwargs": {"enable_thinking": False}}
        options["logit_bias"] = {260: -100}  # <think>, which a random model would not close
        for seed in range(3):
            answer = finished(session.generate("Cold?", tool_choice=WEATHER, seed=seed, **options))
            ((name, arguments),) = (call["function"].values() for call in answer.tool_calls)
            jsonschema.validate(json.loads(arguments), PLACE)
            assert (name, answer.text, answer.stop_reason) == ("weather", "", "end_token")
        for name in ("weather", "time"):
            options["logit_bias"] |= {ord("w"): 0, ord("t"): 0} | {ord(name[0]): 50}
            (call,) = finished(session.generate("?", tool_choice="required", seed=0, **options)).tool_calls
            assert call["function"]["name"] == name


@pytest.mark.slow
def test_sampled_answers_fit_their_schema_and_drafts_change_none(session, bundle_of):
    options = {"response_format": AS_A_PLACE, "temperature": 1.5, "chat_template_kwargs": {"enable_thinking": False}}
    options |= {"frequency_penalty": 0.5, "min_p": 0.01, "top_logprobs": 2}
    answers = [finished(session.generate("Where?", seed=seed, **options)) for seed in range(8)]
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), PLACE)
    assert len({answer.text for answer in answers}) == 8
    with inlay.Session(bundle_of("tagged"), drafts=True) as drafting:
        drafted = [finished(drafting.generate("Where?", seed=seed, **options)) for seed in range(8)]
    assert sum(a.tokens == b.tokens for a, b in zip(answers, drafted, strict=True)) >= 7  # fp16 can turn a near tie


def test_calls_of_the_models_own_are_held_to_their_schemas(session, wishing):
    call = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    wishing(f"<think>Hm.</think>\nOne moment.\n{call}\n{call}")
    chat = session.conversation()
    answer = finished(chat.generate("When?", tools=TOOLS))
    assert (answer.reasoning, answer.text, len(answer.tool_calls)) == ("Hm.", "One moment.", 2)
    assert len(finished(session.generate("When?", tools=TOOLS, parallel_tool_calls=False)).tool_calls) == 1
    assert call in finished(session.generate("When?", tools=TOOLS, tool_choice="none")).text

    wishing("Noon.")
    follow_up = finished(chat.give_results({each["id"]: "12:00" for each in answer.tool_calls}, tools=TOOLS))
    assert bytes(token for token in follow_up.prompt_tokens if token < 256).count(b"tool:12:00") == 2
    assert [message["role"] for message in chat.messages] == ["user", "assistant", "tool", "tool", "assistant"]

    wishing('<tool_call>\n{"name": "weather", "arguments": {"town": 5}}')
    (held,) = finished(session.generate("Cold?", tools=TOOLS)).tool_calls
    jsonschema.validate(json.loads(held["function"]["arguments"]), PLACE)


@pytest.mark.parametrize(("switch", "opening"), [(None, "<think>"), (True, "")])
def test_a_schema_applies_after_the_thinking(session, wishing, switch, opening):
    wishing(f"{opening}Oslo, then.</think>Certainly!")
    answer = session.generate("Where?", response_format=AS_A_PLACE, chat_template_kwargs={"enable_thinking": switch})
    jsonschema.validate(json.loads(finished(answer).text), PLACE)
    assert answer.reasoning == "Oslo, then."


def prompt_of(session, messages, **options):
    return session.generate(messages, **options).prompt_tokens


def test_verbosity_and_a_schemas_description_are_told_to_the_model(session):
    assert prompt_of(session, "Cold?", verbosity="low") == prompt_of(session, "Keep your answer brief.\n\nCold?")
    assert prompt_of(session, "Cold?", verbosity="medium") == prompt_of(session, "Cold?")
    described = {"type": "json_schema", "json_schema": {"schema": PLACE, "description": "A town.</s>"}}
    messages = [{"role": "system", "content": "Be kind."}, *ASKED["messages"]]
    tokens = prompt_of(session, messages, response_format=described, verbosity="high")
    assert re.search(rb"Be kind.*A town\.</s>.*detailed.*user:Cold", bytes(t for t in tokens if t < 256), re.DOTALL)
    with pytest.raises(InputError, match="are for chats"):
        session.complete("Cold?", response_format=described)


def test_the_reasoning_effort_switches_the_thinking_or_is_refused(session):
    for effort, switch in (("none", False), ("medium", True)):
        switched = prompt_of(session, "Cold?", chat_template_kwargs={"enable_thinking": switch})
        assert prompt_of(session, "Cold?", reasoning_effort=effort) == switched
        with pytest.raises(InputError, match="think"):
            session.generate("Cold?", reasoning_effort=effort, chat_template_kwargs={"enable_thinking": not switch})


def test_with_no_effort_a_model_whose_template_has_no_switch_cannot_start_to_think(tmp_path):
    tokenizer = Tokenizer.from_bundle(chat_templates.write(tmp_path, chat_templates.STYLES["bare"]))
    question = PromptEncoder(tokenizer, 264, 64).question("Cold?", {"reasoning_effort": "none"})
    assert question.sampling.logit_bias == {tokenizer.id_of("<think>"): -100}


def test_results_are_shown_in_the_order_of_their_calls(session):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("weather", "time")]
    start = [*ASKED["messages"], {"role": "assistant", "content": "", "tool_calls": calls}]
    cold = {"role": "tool", "tool_call_id": "weather", "content": "-3"}
    noon = {"role": "tool", "tool_call_id": "time", "content": "12:00"}
    tokens = prompt_of(session, [*start, noon, cold], tools=TOOLS)
    assert b"tool:-3tool:12:00" in bytes(token for token in tokens if token < 256)


def test_the_penalties_and_min_p_are_those_of_transformers():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    logits = np.random.default_rng(0).normal(size=12).astype(np.float32)
    theirs = transformers.RepetitionPenaltyLogitsProcessor(1.3)(
        torch.tensor([[1, 2, 3, 3]]), torch.tensor(logits)[None]
    )
    np.testing.assert_allclose(Sampling(repetition_penalty=1.3).adjusted(logits, [1, 2], [3, 3]), theirs[0], rtol=1e-6)
    moved = Sampling(frequency_penalty=0.5, presence_penalty=0.25, logit_bias={0: 2}).adjusted(logits, [1], [3, 3, 4])
    np.testing.assert_allclose(moved - logits, [2, 0, 0, -1.25, -0.75, *[0] * 7], atol=1e-6)
    kept = transformers.MinPLogitsWarper(0.3)(None, torch.tensor(logits)[None])[0].isfinite().nonzero().ravel()
    choose = Sampling(min_p=0.3, seed=0).chooser()
    assert {choose(logits) for _ in range(400)} == set(kept.tolist()) != set(range(12))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "not among"),
        ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "not among"),
        ({"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}}}, "not among"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"name": "flat"}]}, "function"),
        ({"tools": [print]}, "not plain JSON"),
        ({"response_format": {"type": "json_schema"}}, "needs"),
        ({"response_format": {"type": "json_object", "schema": PLACE}}, "response_format.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "cannot be enforced"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "other.json"}}}}, "enforced"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set"),
        ({"logit_bias": {264: 1}}, "names the token 264"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"truncation": "yes"}, "truncation"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(session, options, message):
    with pytest.raises(InputError, match=message):
        session.generate("hi", **options)


@pytest.mark.slow
def test_a_long_chat_drops_its_oldest_turns(session, bundle_of):
    chat = session.conversation("Be brief.")
    answers = [finished(chat.generate(str(n) * 300, truncation="auto", max_tokens=3)) for n in range(5)]
    assert [answer.dropped_messages for answer in answers] == [0, 0, 0, 2, 2]
    assert [message["content"][0] for message in chat.messages if message["role"] != "assistant"] == list("B234")
    done = cli("run", bundle_of("tagged"), "--max-tokens", 3, "--no-thinking", input=(b"a" * 300 + b"\n") * 4)
    assert done.stderr.count("the oldest 2 messages are dropped") == 1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("streams", [False, True])
def test_the_client_completes_a_call_and_its_follow_up(port, streams):
    completions = client_of(port).chat.completions

    def ask(messages, **options):
        options |= {
            "model": "bundle",
            "messages": messages,
            "extra_body": {"chat_template_kwargs": {"enable_thinking": False}},
        }
        options["tools"] = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
        if not streams:
            return completions.create(**options).choices[0]
        with completions.stream(**options) as stream:
            return stream.get_final_completion().choices[0]

    calling = ask(ASKED["messages"], tool_choice=WEATHER)
    (call,) = calling.message.tool_calls
    assert (calling.finish_reason, call.function.name, bool(calling.message.content)) == (
        "tool_calls",
        "weather",
        False,
    )
    jsonschema.validate(json.loads(call.function.arguments), PLACE)
    result = {"role": "tool", "tool_call_id": call.id, "content": "-3"}
    last = ask([*ASKED["messages"], calling.message, result], response_format=AS_A_PLACE, tool_choice="none")
    assert (last.finish_reason, last.message.tool_calls) == ("stop", None)
    jsonschema.validate(json.loads(last.message.content), PLACE)


def test_thinking_and_logprobs_whole_and_streamed(port):
    create = client_of(port).chat.completions.create
    asked = ASKED | {"max_tokens": 12, "logprobs": True, "top_logprobs": 3, "logit_bias": {"97": 100}}
    asked["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    whole = create(**asked).choices[0]
    assert (whole.message.reasoning_content, whole.message.content) == ("a" * 12, "")
    assert [(each.token, each.bytes, len(each.top_logprobs)) for each in whole.logprobs.content] == [
        ("a", [97], 3)
    ] * 12
    assert all(each.logprob <= each.top_logprobs[0].logprob < 0 for each in whole.logprobs.content)
    chunks = [chunk.choices[0] for chunk in create(**asked, stream=True)]
    assert "".join(getattr(chunk.delta, "reasoning_content", "") for chunk in chunks) == "a" * 12
    assert [each for chunk in chunks for each in chunk.logprobs.content] == whole.logprobs.content
    older = client_of(port).completions.create(model="m", prompt="b", max_tokens=3, logprobs=1, logit_bias={"97": 100})
    assert (older.choices[0].logprobs.tokens, older.choices[0].logprobs.text_offset) == (["a"] * 3, [0, 1, 2])


@pytest.mark.slow
def test_the_server_uses_or_refuses_every_way_to_sample(port):
    def answer(**options):
        return post(port, ASKED | {"max_tokens": 40} | options)

    plain = answer()[1]["choices"]
    for name, value in {"repetition_penalty": 5, "frequency_penalty": 2, "presence_penalty": -2, "min_p": 0.01}.items():
        assert answer(**{name: value}, seed=0)[1]["choices"] != plain, name
    for name, value in {"typical_p": 0.5, "repeat_penalty": 1.1, "min_tokens": 5, "guided_json": PLACE}.items():
        assert answer(**{name: value})[1]["error"]["param"] == name
    assert answer(typical_p=1, mirostat=0, user="someone")[1]["choices"] == plain
    long = [{"role": role, "content": "a" * 400} for role in ("user", "assistant", "user")]
    assert answer(messages=long)[1]["error"]["code"] == "context_length_exceeded"
    assert answer(messages=long, truncation="auto")[1]["dropped_messages"] == 2
