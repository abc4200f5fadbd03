"""Clients of a server that a test has started on loopback."""

import contextlib
import http.client
import json

from tests.support.lazy import LazyModule

openai = LazyModule("openai")
HELLO = {"model": "bundle", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 10}


def client_of(port, key="none"):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, timeout=60)


def post(port, body, path="/v1/chat/completions", headers=None, method="POST"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read())
