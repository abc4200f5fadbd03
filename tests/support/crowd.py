"""Many clients at once on every route of a server, some of which leave. Each answer is held to the serial one."""

import collections
import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil

from tests.support.clients import accepted, events_of
from tests.support.lazy import LazyModule

types = LazyModule("openai.types")
audio = LazyModule("openai.types.audio")
chat = LazyModule("openai.types.chat")
responses = LazyModule("openai.types.responses")

# These differ from one reply to the next, and are no part of the answer.
_PASSING = {"id", "item_id", "call_id", "created", "created_at", "prompt_tokens_details", "input_tokens_details"}
_LEAVING_SHARE = 0.25
_PATIENCE = 600


@dataclass(frozen=True)
class Ask:
    path: str
    body: bytes
    # The reply, or each of its events, is of this model of the `openai` package's, if that has one.
    kind: object = None
    content_type: str = "application/json"

    def send(self, port, share=1):
        """Send so much of the request, and return its connection."""
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_PATIENCE)
        connection.putrequest("POST", self.path)
        connection.putheader("content-type", self.content_type)
        connection.putheader("content-length", len(self.body))
        connection.endheaders(self.body[: int(share * len(self.body))])
        return connection

    def answer(self, port):
        """The status, and the reply's documents without what is passing in them."""
        with contextlib.closing(self.send(port)) as connection:
            reply = connection.getresponse()
            body = reply.read().decode()
        if reply.status != 200:
            return reply.status, body
        if reply.headers["content-type"].startswith("text/event-stream"):
            documents = events_of(body)
        else:
            documents = [json.loads(body)]
        for document in documents if self.kind else ():
            accepted(self.kind, document)
        return reply.status, _lasting(documents)


def _lasting(document):
    if isinstance(document, list):
        return [_lasting(part) for part in document]
    if isinstance(document, dict):
        return {key: _lasting(value) for key, value in document.items() if key not in _PASSING}
    return document


def as_json(path, kind=None, **fields):
    return Ask(path, json.dumps(fields).encode(), kind)


def as_upload(sound, kind=None, **fields):
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="a.wav"\r\n\r\n' + sound)
    body = b"".join(b"--boundary\r\ncontent-disposition: form-data; " + part + b"\r\n" for part in parts)
    return Ask("/v1/audio/transcriptions", body + b"--boundary--\r\n", kind, "multipart/form-data; boundary=boundary")


def every_kind_of_request(names, questions, passages, sound, *, max_tokens):
    """The `names` are those of a language model, an embedder, a reranker and a speech model."""
    language_model, embedder, reranker, ears = names
    city = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 12}}, "required": ["city"]}
    weather = {"name": "weather", "parameters": city | {"additionalProperties": False}}
    asks = []
    for seed, question in enumerate(questions):
        sampled = {"model": language_model, "temperature": seed % 2, "seed": seed}
        chatting = {**sampled, "messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
        responding = {**sampled, "input": question, "max_output_tokens": max_tokens}
        embedding = {"model": embedder, "input": [question, *passages], "dimensions": 8 if seed % 2 else None}
        asks += [
            as_json("/v1/chat/completions", chat.ChatCompletion, **chatting),
            as_json("/v1/chat/completions", chat.ChatCompletionChunk, **chatting, stream=True),
            as_json("/v1/completions", types.Completion, **sampled, prompt=question, max_tokens=max_tokens),
            as_json("/v1/responses", responses.Response, **responding),
            as_json("/v1/responses", responses.ResponseStreamEvent, **responding, stream=True),
            as_json("/v1/embeddings", types.CreateEmbeddingResponse, **embedding),
            as_json("/v1/rerank", model=reranker, query=question, documents=passages),
        ]
    calling = {"model": language_model, "tool_choice": "required", "temperature": 0, "stream": True}
    calling |= {"input": questions[0], "tools": [{"type": "function", **weather}], "reasoning": {"effort": "none"}}
    return [
        *asks,
        as_json("/v1/responses", responses.ResponseStreamEvent, **calling),
        as_upload(sound, audio.Transcription, model=ears),
        as_upload(sound, audio.TranscriptionVerbose, model=ears, response_format="verbose_json", prompt="some names"),
        as_upload(sound, audio.TranscriptionStreamEvent, model=ears, stream="true"),
    ]


@dataclass
class Round:
    # The requests are counted as "serial", "429", "left" or "wrong".
    outcomes: collections.Counter
    resident_bytes: int
    descriptors: int


def crowd(port, process_id, asks, *, clients, rounds, requests_a_client, longest_stay, seed=0):
    """Yields a Round each time that all the clients are done. One that leaves stays up to `longest_stay` seconds."""
    serial = [ask.answer(port) for ask in asks]
    assert [reply for status, reply in serial if status != 200] == []

    def outcome(dice):
        index = dice.randrange(len(asks))
        if dice.random() < _LEAVING_SHARE:
            with contextlib.closing(asks[index].send(port, share=dice.choice((0.5, 1, 1)))):
                time.sleep(dice.uniform(0, longest_stay))
            return "left"
        answer = asks[index].answer(port)
        if answer[0] == 429:
            return "429"
        return "serial" if answer == serial[index] else "wrong"

    def client(dice):
        return [outcome(dice) for _ in range(requests_a_client)]

    server = psutil.Process(process_id)
    dice = random.Random(seed)
    for _ in range(rounds):
        outcomes = collections.Counter()
        with ThreadPoolExecutor(clients) as pool:
            for of_one_client in pool.map(client, [random.Random(dice.random()) for _ in range(clients)]):
                outcomes.update(of_one_client)
        _wait_until_idle(server)
        descriptors = server.num_fds() if psutil.POSIX else server.num_handles()
        yield Round(outcomes, server.memory_info().rss, descriptors)


def _wait_until_idle(server):
    deadline = time.monotonic() + _PATIENCE
    while server.cpu_percent(0.2) > 10 or len(server.net_connections()) > 1:
        assert time.monotonic() < deadline, "the server is still at work, and its clients have gone"
