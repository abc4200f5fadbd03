"""Which web pages may call. An origin here is only the text of a header, and every request goes to the application."""

import types

import pytest
from starlette.testclient import TestClient

from inlay import InputError
from inlay.runtime.server.access import checked_origin
from inlay.runtime.server.app import make_app
from inlay.runtime.server.models import ServedModel
from inlay.tasklib.verbs import Embeds

ALLOWED = "access-control-allow-origin"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
KEY = {"authorization": "Bearer secret"}


def client_of_an_embedder(**options):
    embedded = []

    def predict(text, **_options):
        embedded.append(text)
        return {"embedding": [1 / len(text)], "tokens": 1, "truncated": False}

    session = types.SimpleNamespace(predict=predict, prompts={}, takes_photos=False)
    app = make_app([ServedModel("a", session, Embeds, parallel=1, waiting=1)], **options)
    return TestClient(app, base_url="http://127.0.0.1:8000", raise_server_exceptions=False), embedded


@pytest.mark.parametrize(
    "origin", ["http://localhost:5173", "http://127.0.0.1:3000", "https://[::1]", "https://a.example"]
)
def test_a_page_of_localhost_or_of_a_named_origin_reads_replies_and_errors(origin):
    client, _ = client_of_an_embedder(api_key="secret", origins=["https://a.example"])
    client.headers["origin"] = origin
    preflight = client.options("/v1/embeddings", headers=PREFLIGHT)
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
    replies = [
        preflight,
        client.post("/v1/embeddings", json={"input": "a"}, headers=KEY),
        client.post("/v1/embeddings", json={"input": "a"}),
        client.post("/v1/other", json={}, headers=KEY),
        client.post("/v1/embeddings", json={"input": ""}, headers=KEY),
    ]
    assert [reply.status_code for reply in replies] == [200, 200, 401, 404, 500]
    assert {reply.headers[ALLOWED] for reply in replies} == {origin}


@pytest.mark.parametrize("api_key", [None, "secret"])
@pytest.mark.parametrize("origin", ["https://b.example", "http://a.example", "http://localhost.b.example", "null", ""])
def test_any_other_page_is_refused_before_any_work(origin, api_key):
    client, embedded = client_of_an_embedder(api_key=api_key, origins=["https://a.example"])
    client.headers["origin"] = origin
    for reply in (
        client.options("/v1/embeddings", headers=PREFLIGHT),
        client.post("/v1/embeddings", json={"input": "a"}, headers=KEY),
    ):
        assert (reply.status_code, ALLOWED in reply.headers, "--allow-origin" in reply.text) == (403, False, True)
    assert embedded == []


def test_an_origin_is_taken_as_people_type_it():
    typed = {
        "HTTPS://App.Example:443/": "https://app.example",
        "http://bücher.example:8080": "http://xn--bcher-kva.example:8080",
        "http://[fd00::1]:80": "http://[fd00::1]",
        "chrome-extension://abcdef": "chrome-extension://abcdef",
    }
    assert {given: checked_origin(given) for given in typed} == typed
    for given in ("*", "null", "a.example", "a.example:80", "https://*.example", "https://a.example/app", "http://a:b"):
        with pytest.raises(InputError, match="not the origin"):
            checked_origin(given)
