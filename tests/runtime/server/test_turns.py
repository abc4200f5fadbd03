"""On every route, work waits for its turn and holds it until it has ended, and it ends when its client leaves."""

import asyncio
import json
import threading
import types

import pytest

from inlay.load.media.audio import Recording
from inlay.runtime.server.app import make_app
from inlay.runtime.server.models import ServedModel
from inlay.tasklib.verbs import Embeds, Generates, Reranks, Transcribes
from tests.support.tiny_whisper import babble, write_wav

REQUESTS = {
    "chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hello"}]}),
    "embeddings": ("/v1/embeddings", {"input": ["one", "two"]}),
    "responses": ("/v1/responses", {"input": "hello"}),
    "rerank": ("/v1/rerank", {"query": "which", "documents": ["one", "two"]}),
}
VERBS = {"chat": Generates, "embeddings": Embeds, "responses": Generates, "rerank": Reranks}
PATIENCE = 20


class Client:
    """Sends one request straight to the application, and stays until it is told to leave."""

    def __init__(self, app, path, body, content_type=b"application/json"):
        self._messages = asyncio.Queue()
        self._messages.put_nowait({"type": "http.request", "body": body})
        headers = [(b"content-type", content_type)]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers, "query_string": b""}
        self.served = asyncio.create_task(app(scope, self._messages.get, self._send))

    async def _send(self, message):
        raise AssertionError(f"a client that left was sent {message}")

    def leave(self):
        self._messages.put_nowait({"type": "http.disconnect"})


class SlowStep:
    """Stands for work that cannot be interrupted, and counts how often it was begun."""

    def __init__(self):
        self.begun = 0
        self.may_end = threading.Event()

    def __call__(self, *_arguments, **_options):
        self.begun += 1
        assert self.may_end.wait(PATIENCE)


async def leave_during_the_first_step(step, connect):
    """Seven clients come and go while the first one's work is in its first step. Returns how many steps were begun."""
    async with asyncio.timeout(PATIENCE):
        first = connect()
        while not step.begun:
            await asyncio.sleep(0.01)
        others = [connect() for _ in range(6)]
        await asyncio.sleep(0.1)
        first.leave()
        await asyncio.sleep(0.1)  # The turn would pass on now, if the first did not hold it.
        for client in others:
            client.leave()
        await asyncio.gather(*(client.served for client in others))
        step.may_end.set()
        await first.served
    return step.begun


@pytest.mark.parametrize("route", REQUESTS)
def test_text_waits_for_its_turn(route):
    step = SlowStep()
    session = types.SimpleNamespace(generate=step, predict=step, sampling_defaults={}, prompts={}, takes_photos=False)
    path, document = REQUESTS[route]

    async def main():
        app = make_app([ServedModel("a", session, VERBS[route], parallel=1, waiting=8)])
        body = json.dumps({"model": "a", **document}).encode()
        return await leave_during_the_first_step(step, lambda: Client(app, path, body))

    assert asyncio.run(main()) == 1


def test_an_upload_is_decoded_in_its_turn_and_no_further_once_its_client_has_left(tmp_path, monkeypatch):
    step = SlowStep()
    monkeypatch.setattr(Recording, "_check_level", step)  # It is called for each frame that is decoded.
    sound = write_wav(tmp_path / "a.wav", babble(9)).read_bytes()
    body = b'--x\r\ncontent-disposition: form-data; name="file"; filename="a.wav"\r\n\r\n' + sound + b"\r\n--x--\r\n"

    async def main():
        app = make_app([ServedModel("a", None, Transcribes, parallel=1, waiting=8)])
        form = b"multipart/form-data; boundary=x"
        return await leave_during_the_first_step(step, lambda: Client(app, "/v1/audio/transcriptions", body, form))

    assert asyncio.run(main()) == 1
