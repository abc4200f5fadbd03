"""Several bundles on one port."""

import contextlib
import json
import shutil
import subprocess
import threading
import types

import numpy as np
import pytest

import inlay
from inlay.backends.qnn import provider
from inlay.backends.registry import loader_for
from inlay.bundle.folder import Bundle
from inlay.runtime.server.fit import check_fit
from inlay.runtime.server.models import ServedModel
from inlay.runtime.server.serve import serve
from inlay.tasklib.verbs import Embeds, Generates
from tests.support.clients import HELLO, accepted, client_of, openai, post, serving, serving_here
from tests.support.commands import INLAY
from tests.support.crowd import as_json, as_upload, audio, crowd, every_kind_of_request
from tests.support.folders import edit_json
from tests.support.tiny_whisper import RATE, write_wav

DOCUMENTS = ["the river", "good film", "paris", "new york is bad"]


def test_the_model_chooses_the_bundle(application, bundles):
    _, listed = post(application, b"", "/v1/models", method="GET")
    assert [accepted(openai.types.Model, card).id for card in listed["data"]] == list(bundles)

    def embedding(**fields):
        status, reply = post(application, {"input": "film", **fields}, "/v1/embeddings")
        return status, reply.get("model") or reply["error"]["message"]

    assert embedding(model="embedder") == embedding() == embedding(model="text-embedding-3-small") == (200, "embedder")
    assert embedding(model="ears") == (400, '"ears" does not answer this route; use "embedder".')
    assert embedding(model="embeder") == (
        404,
        'this server has no model "embeder"; it has "bundle", "embedder", "reranker", "ears".',
    )


def embedder_that_gives(name, predict, **queue):
    def prediction(text, **_options):
        return {"embedding": predict(text), "tokens": 1, "truncated": False}

    session = types.SimpleNamespace(predict=prediction, prompts={}, takes_photos=False)
    return ServedModel(name, session, Embeds, **{"parallel": 1, "waiting": 1, **queue})


def test_two_of_a_kind_must_be_named_and_a_missing_route_says_what_it_needs():
    with serving_here(embedder_that_gives("a", lambda _: [1]), embedder_that_gives("b", lambda _: [2])) as port:
        create = client_of(port).embeddings.create
        assert [create(model=name, input="x").data[0].embedding for name in "ab"] == [[1], [2]]
        with pytest.raises(openai.BadRequestError, match='one of "a", "b"'):
            create(model="text-embedding-3-small", input="x")
        needs = {"responses": "a language model", "rerank": "a reranker", "audio/transcriptions": "a speech model"}
        for route, subject in needs.items():
            status, reply = post(port, {}, f"/v1/{route}")
            assert (status, f"needs the bundle of {subject}" in reply["error"]["message"]) == (400, True)
        status, reply = post(port, {}, "/embeddings")
        assert (status, reply["error"]["message"]) == (404, "POST /embeddings: Not Found; use /v1/embeddings.")


def test_answers_that_take_every_turn_hold_up_no_embedding():
    """There are more turns than asyncio's own pool ever has threads."""
    turns = 40
    begun = threading.Semaphore(0)
    may_end = threading.Event()

    def generate(*_arguments, **_options):
        begun.release()
        may_end.wait(60)

    session = types.SimpleNamespace(generate=generate, sampling_defaults={}, takes_photos=False)
    talker = ServedModel("bundle", session, Generates, parallel=turns, waiting=0)
    with serving_here(talker, embedder_that_gives("b", lambda _: [2])) as port, contextlib.ExitStack() as stack:
        stack.callback(may_end.set)
        for _ in range(turns):
            stack.callback(as_json("/v1/chat/completions", **HELLO).send(port).close)
            assert begun.acquire(timeout=20)
        assert post(port, HELLO)[0] == 429
        assert client_of(port).embeddings.create(model="b", input="x").data[0].embedding == [2]


def test_a_long_list_of_texts_holds_up_no_short_one():
    short_is_done = threading.Event()
    long_has_begun = threading.Event()
    seen = []

    def predict(text):
        seen.append(text)
        long_has_begun.set()
        short_is_done.wait(0.01)
        return [1]

    with serving_here(embedder_that_gives("a", predict)) as port:
        with contextlib.closing(as_json("/v1/embeddings", input=["long"] * 2000).send(port)) as long:
            assert long_has_begun.wait(20)
            assert post(port, {"input": "short"}, "/v1/embeddings")[0] == 200
            short_is_done.set()
            assert long.getresponse().status == 200
        assert seen.index("short") < len(seen) - 1


def test_fewer_dimensions_are_the_first_at_a_length_of_one(application):
    def vector(**fields):
        return np.array(
            client_of(application).embeddings.create(model="embedder", input="film", **fields).data[0].embedding
        )

    whole = vector()
    for form in ({}, {"encoding_format": "float"}):
        np.testing.assert_allclose(vector(dimensions=5, **form), whole[:5] / np.linalg.norm(whole[:5]), rtol=1e-6)
    assert vector(dimensions=len(whole)).tolist() == whole.tolist()
    for dimensions in (0, len(whole) + 1):
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            vector(dimensions=dimensions)


def test_reranking_as_each_client_asks(application, bundles):
    with inlay.Session(bundles["reranker"]) as session:
        logits = np.array([session.predict(("film", document))["score"] for document in DOCUMENTS])
    order = np.argsort(-logits).tolist()
    assert order != sorted(order)
    scores = pytest.approx((1 / (1 + np.exp(-logits)))[order])

    def rerank(path="/v1/rerank", **fields):
        status, reply = post(application, {"query": "film", **fields}, path)
        assert status == 200, reply
        return reply

    jina = rerank(documents=DOCUMENTS, model="reranker", top_n=None)["results"]
    assert [(result["index"], result["document"]["text"]) for result in jina] == [(i, DOCUMENTS[i]) for i in order]
    assert [result["relevance_score"] for result in jina] == scores
    assert rerank("/v2/rerank", documents=DOCUMENTS, top_n=2, max_tokens_per_doc=4000)["results"] == jina[:2]
    assert rerank(documents=DOCUMENTS, top_n=0, truncate_prompt_tokens=-1)["results"] == jina
    assert "document" not in rerank(documents=DOCUMENTS, return_documents=False)["results"][0]
    objects = [{"text": text, "page": page} for page, text in enumerate(DOCUMENTS)]
    (best,) = rerank(documents=objects, rank_fields=["text"], top_k=1)["results"]
    assert best == jina[0] | {"document": objects[order[0]]}
    assert rerank(documents=[])["results"] == []

    tei = rerank("/rerank", texts=DOCUMENTS, return_text=True)
    assert ([result["score"] for result in tei], tei[0]["text"]) == (scores, DOCUMENTS[order[0]])
    assert [result["score"] for result in rerank(texts=DOCUMENTS, raw_scores=True)] == logits[order].tolist()
    assert rerank(documents=["film " * 99])["results"][0]["truncated"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": None}, ""),
        ({"texts": ["a"]}, ""),
        ({"documents": [{"title": "a"}]}, "documents"),
        ({"documents": [{"text": "a", "image": "a.png"}]}, "documents"),
        ({"documents": ["a"] * 2049}, "documents"),
        ({"documents": ["film " * 99], "truncate": False}, "documents"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"max_chunks_per_doc": 3}, "max_chunks_per_doc"),
        ({"max_tokens_per_doc": 2}, "max_tokens_per_doc"),
        ({"truncate_prompt_tokens": 2}, "truncate_prompt_tokens"),
        ({"instruction": "Prefer rivers."}, "instruction"),
        ({"top_n": -1}, "top_n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reranking_refuses_what_it_cannot_follow(application, fields, param):
    status, reply = post(application, {"query": "film", "documents": DOCUMENTS, **fields}, "/v1/rerank")
    assert (status, reply["error"]["param"]) == (400, param)


def test_a_verbose_transcript_has_the_decoders_own_figures(application, bundles, sound, tmp_path):
    with inlay.Session(bundles["ears"]) as session:
        transcription = session.transcribe(sound, prompt="some names")
        segments = transcription.finish()["segments"]
    verbose = {"kind": audio.TranscriptionVerbose, "response_format": "verbose_json"}
    _, (reply,) = as_upload(sound, prompt="some names", **verbose).answer(application)
    assert reply["segments"] == [a | b for a, b in zip(segments, transcription.details, strict=True)] != []
    silence = write_wav(tmp_path / "a.wav", np.zeros(RATE)).read_bytes()
    assert as_upload(silence, **verbose).answer(application)[1][0]["segments"] == []


def loaders_with_a_limit(bundles, folder, megabytes):
    loaders = {}
    for name in ("bundle", "embedder", "ears"):
        copy = shutil.copytree(bundles[name], folder / name)

        def change(manifest):
            manifest["target"]["mappable_mb"] = megabytes
            for binary in manifest["compiled"]["memory"].values():
                binary.update(weights=2**20, inputs_and_outputs=0, spill=0)

        if name != "bundle":  # That one is for the GPU, and takes nothing of the NPU's.
            edit_json(copy / "inlay.json", change)
        loaders[name] = loader_for(Bundle.open(copy))
    return loaders


def test_bundles_must_fit_the_npu_together(bundles, tmp_path, monkeypatch):
    binaries = sum(len(Bundle.open(bundles[name]).manifest.binaries) for name in ("embedder", "ears"))
    fitting = loaders_with_a_limit(bundles, tmp_path / "a", binaries)
    too_large = loaders_with_a_limit(bundles, tmp_path / "b", binaries - 1)
    assert check_fit(too_large, "cpu")[0].startswith("warning: the bundles will not fit")

    monkeypatch.setattr(provider, "has_hardware", lambda _processor: True)
    assert check_fit(fitting, "auto")[0].startswith("the bundles fit")
    assert check_fit({"ears": too_large["ears"]}, "auto") == []
    with pytest.raises(inlay.InputError, match=r"do not fit .* \(embedder \d MB, ears \d MB\)"):
        start([loader.bundle.folder for loader in too_large.values()])


def start(folders, **options):
    defaults = {"host": "127.0.0.1", "port": 0, "api_key": None, "origins": [], "parallel": 1, "waiting": 1}
    defaults |= {"on": "auto", "power": "balanced", "idle_power": None, "drafts": None}
    serve(folders, **defaults | options, announce=lambda _: pytest.fail("it started"))


def test_it_refuses_two_bundles_of_one_name_and_drafts_that_none_has(bundles, tmp_path):
    with pytest.raises(inlay.InputError, match='both be served as the model "ears"'):
        start([bundles["ears"], shutil.copytree(bundles["embedder"], tmp_path / "ears")])
    with pytest.raises(inlay.InputError, match="no bundle has a graph for drafts"):
        start([bundles["ears"], bundles["embedder"]], drafts=True)


@pytest.mark.slow
def test_it_says_what_it_serves_and_gives_drafts_to_those_that_have_them(bundles):
    command = [*INLAY, "serve", *bundles.values(), "--port", "0", "--drafts", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        lines = []
        for line in server.stdout:
            lines.append(line)
            if line == "}\n":
                break
    report = json.loads("".join(lines))
    assert (report["model"], report["ran_on"], report["url"].endswith("/v1")) == ("bundle", "cpu", True)
    assert [running["model"] for running in report["models"]] == list(bundles)
    assert report["fit"][0].startswith("the bundles fit the NPU of snapdragon-x-elite")


@pytest.mark.slow
def test_forty_clients_get_the_serial_answers_or_429_and_leave_nothing_behind(bundles, sound):
    asks = every_kind_of_request(bundles, ["film", "the river"], DOCUMENTS, sound, max_tokens=8)
    with serving(*bundles.values(), "--queue", 4) as (port, server):
        rounds = list(crowd(port, server.pid, asks, clients=40, rounds=4, requests_a_client=2, longest_stay=0.1))
        assert {ask.answer(port)[0] for ask in asks} == {200}
    assert {outcome for state in rounds for outcome in state.outcomes} == {"serial", "429", "left"}
    assert rounds[-1].resident_bytes < 1.1 * rounds[1].resident_bytes
    assert rounds[-1].descriptors == rounds[1].descriptors
