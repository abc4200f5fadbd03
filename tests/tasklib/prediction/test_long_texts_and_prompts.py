"""A prompt by its name, a text that is longer than a bundle's graphs, and the cost of long inputs."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from starlette.testclient import TestClient

import inlay
from inlay import InputError
from inlay.models.tokenizer import encoder as encoder_tokenizer
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.runtime.server.app import make_app
from inlay.runtime.server.models import ServedModel
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.verbs import Embeds
from inlay.tasks import reranking
from inlay.tasks.text_classification import TASK as CLASSIFIER
from inlay.tasks.text_embedding import TASK as EMBEDDER
from inlay.tasks.token_classification import TASK as TAGGER
from tests.support.commands import cli, cli_json
from tests.support.folders import edit_json
from tests.support.published_models import build, labels
from tests.support.text_models import read, tokenizer_of, write_model, write_modules

PROMPTS = {"query": "query: ", "passage": "the river ", "Clustering": "good "}
LONG = "the film is good " * 8
ID = tokenizer_of("WordPiece").token_to_id


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its library reads 64 tokens, and the bundle 16."""
    folder = tmp_path_factory.mktemp("embedder")
    model = write_modules(write_model(folder / "model", settings={"model_max_length": 64}), prompts=PROMPTS)
    result = build(model, folder / "bundle", context_length=16, precision="fp16")
    assert result.verdict == "good"
    return Path(result.output)


@pytest.fixture(scope="module")
def session(embedder):
    with inlay.Session(embedder) as opened:
        yield opened


@pytest.mark.compiler
def test_predict_takes_a_prompts_name(session):
    assert session.prompts == {"document": "", **PROMPTS}
    assert session.predict("film", prompt_name="query") == session.predict("query: film") != session.predict("film")
    with pytest.raises(InputError, match=r'no prompt named "Query".*\n.*query, document, passage, Clustering'):
        session.predict("film", prompt_name="Query")


@pytest.mark.compiler
def test_a_text_that_the_library_would_read_more_of_is_refused_unless_a_cut_is_asked_for(session):
    with pytest.raises(InputError, match=r'34 tokens.* 16 .*all.*\n.*--context-length 34 .*--truncate.*="auto"'):
        session.predict(LONG)
    with pytest.raises(InputError, match="--context-length 64 "):
        session.predict(LONG * 3)
    fitting = session.predict(" ".join(LONG.split()[:14]))
    assert (fitting["tokens"], fitting["truncated"]) == (16, False)
    assert session.predict(LONG, truncation="auto") == fitting | {"truncated": True}


@pytest.mark.slow
def test_run_takes_both_options(embedder, session, tmp_path):
    (tmp_path / "texts.jsonl").write_text(json.dumps({"id": 1, "text": LONG}))
    command = ("run", embedder, "--input", tmp_path / "texts.jsonl", "--prompt-name", "query")
    assert "--truncate" in cli(*command).stderr
    (result,) = cli_json(*command, "--truncate")["results"]
    assert result["embedding"] == session.predict(LONG, prompt_name="query", truncation="auto")["embedding"]


@pytest.mark.compiler
def test_the_server_takes_them_as_other_services_do(session):
    app = make_app([ServedModel("embedder", session, Embeds, parallel=1, waiting=1)])
    with TestClient(app, base_url="http://127.0.0.1") as client:

        def answer(**request):
            document = client.post("/v1/embeddings", json=request).json()
            return document["error"]["message"] if "error" in document else document["data"][0]["embedding"]

        for request, name in (
            ({}, None),
            ({"prompt_name": "document"}, "document"),
            ({"input_type": "search_query"}, "query"),
            ({"input_type": "document"}, "passage"),
            ({"input_type": "clustering"}, "Clustering"),
        ):
            assert answer(input="film", **request) == session.predict("film", prompt_name=name)["embedding"]
        assert "choose from query, document" in answer(input="film", input_type="image")
        assert '"task"' in answer(input="film", task="retrieval.query")
        cut = session.predict(LONG, truncation="auto")["embedding"]
        for request in ({"truncate": True}, {"truncate": "END"}, {"truncation": True}, {"truncation": "auto"}):
            assert answer(input=LONG, **request) == cut
        for request in ({}, {"truncate": "NONE"}, {"truncation": False}):
            assert 'send "truncate": true' in answer(input=LONG, **request)


@pytest.mark.compiler
def test_a_bundle_that_does_not_know_its_librarys_limit_cuts_as_it_did(embedder, session, tmp_path):
    older = shutil.copytree(embedder, tmp_path / "older")
    edit_json(older / "inlay.json", lambda manifest: manifest["task"].update(text={"padding_token": ID("[PAD]")}))
    with inlay.Session(older) as opened:
        assert opened.predict(LONG) == session.predict(LONG, truncation="auto")
        with pytest.raises(InputError, match="build the bundle again"):
            opened.predict("film", prompt_name="query")


def test_a_text_that_the_library_cuts_at_the_same_place_is_cut(tmp_path):
    _, encoder, _ = read(EMBEDDER, write_model(tmp_path))
    assert [window.facts for window in encoder.windows(LONG, ItemOptions())] == [{"tokens": 16, "truncated": True}]


def test_by_default_a_model_of_8192_tokens_gets_512_and_refuses_more(tmp_path):
    folder = write_model(tmp_path, settings={"model_max_length": 10**30}, config={"max_position_embeddings": 8192})
    _, encoder, _ = read(EMBEDDER, folder)
    assert encoder.windows("film " * 510, ItemOptions())[0].facts == {"tokens": 512, "truncated": False}
    with pytest.raises(InputError, match="--context-length 513"):
        encoder.windows("film " * 511, ItemOptions())


def test_calibration_sees_every_prompt_at_every_length(tmp_path):
    folder = write_modules(write_model(tmp_path, settings={"model_max_length": 64}), prompts=PROMPTS)
    (tmp_path / "texts.txt").write_text("film\nfilm is bad\n" * 4)
    program, _, _ = read(EMBEDDER, folder, calibration=(str(tmp_path / "texts.txt"),))
    EMBEDDER.model_reader().add_calibration(program)
    assert len(program.components) == 2
    for component in program.components:
        first_tokens = {int(sample["input_ids"][0, 1]) for sample in component.samples}
        assert first_tokens == set(map(ID, ("film", "query", "the", "good")))


def test_a_few_calibration_texts_are_joined_by_the_built_in_ones(tmp_path):
    (tmp_path / "texts.txt").write_text("paris")
    program, _, _ = read(EMBEDDER, write_model(tmp_path), calibration=(str(tmp_path / "texts.txt"),))
    EMBEDDER.model_reader().add_calibration(program)
    rows = {tuple(sample["input_ids"][0, 1:3]) for sample in program.components[0].samples}
    assert (ID("paris"), ID("[SEP]")) in rows
    assert len(rows) > 8


def test_an_added_token_with_no_embedding_refuses_only_a_text_that_has_it(tmp_path):
    _, encoder, _ = read(EMBEDDER, write_model(tmp_path, config={"vocab_size": ID("Added")}))
    assert encoder.count("film") == 3
    with pytest.raises(InputError, match="has no embedding for it"):
        encoder.encode("Added")


def test_a_decoder_that_classifies_is_padded_with_the_token_that_it_looks_for(tmp_path):
    def padding(**config):
        settings = {"pad_token": "[PAD]"}
        config = {"model_type": "llama", **config}
        folder = write_model(tmp_path, "LlamaForSequenceClassification", settings, config, output="scores")
        return read(CLASSIFIER, folder / "model.onnx")[1].encode("film").arrays["input_ids"][0, -1]

    assert padding(pad_token_id=0) == 0 != ID("[PAD]")
    with pytest.raises(InputError, match="pad_token_id"):
        padding()


def write_tagger(folder, **settings):
    table = np.tile([5.0, 0, 0], (512, 1))
    table[[ID("new"), ID("paris")]] = 0, 5, 0
    table[ID("york")] = 0, 0, 5
    config = {"id2label": labels("O", "B-LOC", "I-LOC")["id2label"]}
    return write_model(folder, "BertForTokenClassification", settings, config, output="logits", table=table)


@pytest.mark.compiler
def test_a_tagger_loses_no_entity_at_a_seam_or_at_the_end(tmp_path):
    build(write_tagger(tmp_path / "model"), tmp_path / "bundle", precision="fp16")
    with inlay.Session(tmp_path / "bundle") as session:
        for before in range(30):
            text = "the " * before + "New York" + " xyz is" * (before % 7) + " good, Paris"
            answer = session.predict(text)
            assert [(entity["text"], entity["start"]) for entity in answer["entities"]] == [
                ("New York", 4 * before),
                ("Paris", len(text) - 5),
            ]
            assert (answer["tokens"], answer["truncated"]) == (before + 7 + 4 * (before % 7), False)
        longer_than_a_window = "new" + " york" * 40
        assert [entity["text"] for entity in session.predict(longer_than_a_window)["entities"]] == [
            longer_than_a_window
        ]
        assert session.predict("the " * 20 + "paris", truncation="auto")["entities"] == []


def test_a_word_is_read_with_a_quarter_of_a_window_on_each_side(tmp_path):
    _, encoder, _ = read(TAGGER, write_tagger(tmp_path, model_max_length=42))
    text = "the " * 131
    windows = encoder.windows(text, ItemOptions())
    assert [start for window in windows for start, _ in window.words] == list(range(0, len(text), 4))
    places = [np.flatnonzero(window.arrays["#starts a word"]) - 1 for window in windows]
    assert min(inner.min() for inner in places[1:]) >= 10
    assert max(inner.max() for inner in places[:-1]) < 30


def test_a_tagger_that_is_cut_from_the_left_keeps_its_last_words(tmp_path):
    _, encoder, _ = read(TAGGER, write_tagger(tmp_path, truncation_side="left"))
    assert encoder.encode("the " * 30 + "paris").words[-2:] == [(116, 119), (120, 125)]


@pytest.mark.parametrize("kind", ["WordPiece", "byte-level BPE", "BPE", "Unigram"])
def test_a_words_first_token_is_the_one_that_holds_its_first_character(kind):
    library = tokenizer_of(kind)
    text = "\nthe film\n\n paris  is\t12 (the) " + "-" * 301 + " paris " + "東京" * 80 + " good\nfilm "
    offsets = library.encode(text, add_special_tokens=False).offsets
    words = EncoderTokenizer(library.to_str(), "it").words(text, 10**6)
    assert [text[start:end] for start, end in words.values()][-2:] == ["good", "film"]
    assert "".join(text[start:end] for start, end in words.values()).count("京") == 80
    for place, (start, _) in words.items():
        if text[start] != "-":
            assert start - 1 <= offsets[place][0] <= start <= offsets[place][1], text[start : start + 9]


def test_short_lines_are_joined_to_fill_a_long_graph_with_one_pass_over_each(tmp_path, monkeypatch):
    characters = []
    bare_tokens = encoder_tokenizer.bare_tokens
    monkeypatch.setattr(
        encoder_tokenizer, "bare_tokens", lambda codec, text: characters.append(len(text)) or bare_tokens(codec, text)
    )
    _, encoder, _ = read(EMBEDDER, write_model(tmp_path), context_length=(16, 4096))
    ((joined,),) = EMBEDDER.takes.reader().batches(encoder, [("the film",)], 1)["tokens_4096"]
    assert sum(characters) < 2 * len(joined)
    assert encoder.count(joined) == 4096


@pytest.mark.parametrize("count", [1, 2, 7, 64, 150])
def test_a_rerankers_counts_are_those_of_every_pair(count):
    random = np.random.default_rng(count)
    theirs = random.integers(0, 40, count) / 32
    ours = theirs + random.integers(-4, 5, count) / 32
    expected = np.zeros((count, 3), int)
    for one, other in itertools.permutations(range(count), 2):
        gap = theirs[one] - theirs[other]
        is_same = gap * (ours[one] - ours[other]) > 0
        expected[one] += is_same, gap != 0, gap != 0 and not is_same and abs(gap) < 0.1
    outcomes = reranking.Ranks(output="logits", is_squashed=False).compare(ours.tolist(), theirs.tolist())
    assert [[outcome.agreed, outcome.total, outcome.near_ties] for outcome in outcomes] == expected.tolist()
