"""`inlay serve`, through OpenAI's own client. Every server here is started by its test, on loopback."""

import http.client
import json
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

import inlay
from inlay.runtime.server.app import make_app
from inlay.runtime.server.models import ServedModel
from inlay.tasklib.generation.sequence import TokenSequence
from inlay.tasklib.verbs import Generates
from tests.support.clients import HELLO, client_of, openai, post
from tests.support.commands import INLAY, cli


@pytest.fixture(scope="module")
def port(built):
    with subprocess.Popen([*INLAY, "serve", built.output, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(server.stdout.readline().rpartition(":")[2].removesuffix("/v1\n"))
        finally:
            server.terminate()
        assert server.wait(20) == 0


def test_plain_and_streamed_chats(port, built):
    client, expected = client_of(port), inlay.Session(built.output).generate("hello", max_tokens=10)
    text = "".join(expected)
    assert [model.id for model in client.models.list()] == [client.models.retrieve("bundle").id] == ["bundle"]
    plain = client.chat.completions.create(**HELLO)
    assert (plain.choices[0].message.content, plain.choices[0].finish_reason) == (text, "length")
    assert (plain.usage.prompt_tokens, plain.usage.completion_tokens) == (len(expected.prompt_tokens), 10)
    *chunks, counts = client.chat.completions.create(**HELLO, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (counts.usage.total_tokens, counts.usage.prompt_tokens_details.cached_tokens) == (
        plain.usage.total_tokens,
        8,
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": "hel"}, {"type": "text", "text": "lo"}]}]
    stopped = client.chat.completions.create(**HELLO | {"messages": parts}, stop=text[-1]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[-1])[0], "stop")


def test_completions_have_no_template(port):
    create, asked = client_of(port).completions.create, {"model": "bundle", "prompt": "abc", "max_tokens": 6}
    plain = create(**asked)
    assert plain.usage.prompt_tokens == 3
    assert "".join(chunk.choices[0].text for chunk in create(**asked, stream=True)) == plain.choices[0].text


def test_eight_clients_get_the_answers_that_each_gets_alone(port):
    def ask(index):
        asked = HELLO | {"messages": [{"role": "user", "content": f"question {index}"}], "max_tokens": 25}
        reply = client_of(port).chat.completions.create(
            **asked, temperature=index % 3 / 2, seed=index, stream=index % 2 == 1
        )
        return (
            "".join(c.choices[0].delta.content or "" for c in reply) if index % 2 else reply.choices[0].message.content
        )

    alone = list(map(ask, range(8)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == alone
    assert len(set(alone)) > 4


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"[" * 5000, 400, "nests deeper"),
        (b"\xff", 400, "UTF-8"),
        (HELLO | {"\ud800": 1}, 400, "valid Unicode"),
        (HELLO | {"metadata": {"a": float("nan")}}, 400, "NaN"),
        ({"messages": []}, 400, "messages"),
        (HELLO | {"temperature": "hot"}, 400, "temperature"),
        (HELLO | {"n": 2}, 400, "unsupported_parameter"),
        (HELLO | {"stop": ["a"] * 99}, 400, "stop"),
        (HELLO | {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "nicode"),
        (HELLO | {"messages": [{"role": "user", "content": "x" * 99}], "stream": True}, 400, "context_length_exceeded"),
        (HELLO | {"padding": "x" * 2**20}, 413, "larger than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_openais_shape(port, body, status, words):
    found, document = post(port, body)
    assert (found, set(document["error"])) == (status, {"message", "type", "param", "code"})
    assert words in json.dumps(document)


def test_other_routes_and_web_pages_are_refused(port):
    assert [post(port, HELLO, "/chat")[0], post(port, HELLO, method="PUT")[0]] == [404, 405]
    assert [
        post(port, HELLO, headers={name: value})[0] for name, value in (("Host", "a.example"), ("Origin", "null"))
    ] == [403, 403]


@pytest.mark.slow
def test_it_refuses_to_start_unsafely_or_in_vain(port, built, network):
    for arguments, words in (
        ([built.output, "--host", "0.0.0.0"], "needs an API key"),
        ([built.output, "--port", port], "cannot listen"),
        ([network[0]], "only language models"),
    ):
        done = cli("serve", *arguments)
        assert (done.returncode, words in done.stderr) == (2, True)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def held(built, monkeypatch):
    """A server in this process, with one turn and one waiting place, whose decoding goes a step at a time."""
    steps, decode, decoded = threading.Semaphore(0), TokenSequence.decode, []
    monkeypatch.setattr(
        TokenSequence, "decode", lambda *given: decoded.append(1) or (steps.acquire(timeout=20) and decode(*given))
    )
    with (
        inlay.Session(built.output, power="burst", idle_power="power_saver") as session,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        app = make_app([ServedModel("bundle", session, Generates, parallel=1, waiting=1)], api_key="secret")
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        yield listener.getsockname()[1], session, steps, decoded, server
        steps.release(1000)
        server.should_exit = True
        thread.join()


def test_a_key_is_required_and_the_queue_is_bounded(held):
    port, _, steps, decoded, _ = held
    with pytest.raises(openai.AuthenticationError):
        client_of(port, "wrong").models.list()
    with ThreadPoolExecutor(4) as pool:
        asked = [pool.submit(client_of(port, "secret").chat.completions.create, **HELLO) for _ in range(4)]
        wait_until(lambda: decoded and sum(each.done() for each in asked) == 2)
        assert len(decoded) == 1
        steps.release(1000)
    assert sorted(type(each.exception()).__name__ for each in asked) == ["NoneType"] * 2 + ["RateLimitError"] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_work(held, stream):
    port, session, steps, decoded, server = held
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        "POST",
        "/v1/chat/completions",
        json.dumps(HELLO | {"stream": stream, "max_tokens": 40}),
        {"Authorization": "Bearer secret"},
    )
    wait_until(lambda: decoded)
    assert session.power.mode == "burst"
    connection.close()
    wait_until(lambda: not server.server_state.connections)
    time.sleep(0.2)
    steps.release(1000)
    wait_until(lambda: session.power.mode == "power_saver")
    assert len(decoded) <= 2
    assert client_of(port, "secret").chat.completions.create(**HELLO).usage.completion_tokens == 10
