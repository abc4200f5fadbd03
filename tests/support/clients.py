"""Servers that a test starts on loopback, and their clients."""

import contextlib
import http.client
import json
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import pydantic

from inlay.runtime.server.app import make_app
from inlay.runtime.server.lifetime import Server
from tests.support.commands import INLAY
from tests.support.lazy import LazyModule

openai = LazyModule("openai")
HELLO = {"model": "bundle", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 10}


@contextlib.contextmanager
def serving(*arguments):
    """`inlay serve`, in a process of its own. Yields its port and that process."""
    command = [*INLAY, "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield urlsplit(server.stdout.readline().split()[-1]).port, server
        finally:
            server.terminate()


@contextlib.contextmanager
def serving_here(*models, **options):
    """A server in a thread of this process, whose parts a test can replace. Yields its port."""
    server = Server(make_app(models, **options), threads=sum(model.most_threads for model in models))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def client_of(port, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=60)


def post(port, body, path="/v1/chat/completions", headers=None, method="POST"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def events_of(body):
    """The documents of a stream."""
    lines = [line.removeprefix("data: ") for line in body.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def accepted(kind, document):
    """The document as one of the `openai` package's models. Its client builds them without checking anything."""
    return pydantic.TypeAdapter(kind).validate_json(json.dumps(document), strict=True)
