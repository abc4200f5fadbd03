"""Text models by their folder, held to their own libraries from the text to the result."""

import base64
import shutil
import subprocess

import numpy as np
import pytest

import inlay
from inlay import InputError
from inlay.load.models.opened import open_model
from inlay.load.models.pretrained import find_pretrained
from inlay.load.pytorch import export
from inlay.load.pytorch.messages import Wanted
from tests.support import published_models as models
from tests.support.commands import INLAY, cli, cli_json
from tests.support.folders import edit_json
from tests.support.published_models import TARGET, build

TEXTS = ["The film was good.", "Paris, and the river in London!", "bad", "Ünïcode 東京 too", "it was not bad " * 30]


def cosine(ours, theirs):
    return float(np.dot(ours, theirs) / np.linalg.norm(ours) / np.linalg.norm(theirs))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    model = models.sentence_transformer(folder / "model")
    expected = pytest.importorskip("sentence_transformers").SentenceTransformer(str(model)).encode(TEXTS)
    return cli_json("build", model, "--target", TARGET, "-o", folder / "embedder"), expected


@pytest.mark.slow
def test_an_embedder_needs_no_data_and_has_several_lengths_on_one_binary(embedder):
    report, _ = embedder
    assert (report["verdict"], report["placement"]["cpu_nodes"], report["warnings"]) == ("good", 0, [])
    assert [graph["name"] for graph in report["graphs"]] == ["tokens_32", "tokens_48"]
    assert report["bytes"]["saved_by_sharing"] > 0
    assert (report["task"]["name"], report["task"]["metric"]) == ("text-embedding", "least cosine")
    assert 0.99 < report["task"]["value"] < 1


@pytest.mark.slow
def test_its_vectors_are_the_librarys_and_a_long_text_is_said_to_be_cut(embedder, tmp_path):
    report, expected = embedder
    (tmp_path / "lines.txt").write_bytes("\r\n\r\n".join(TEXTS).encode("utf-16"))
    answer = cli_json("run", report["output"], "--input", tmp_path / "lines.txt")
    assert [each["input"] for each in answer["results"]] == [text.strip() for text in TEXTS]
    for each, vector in zip(answer["results"], expected, strict=True):
        assert cosine(each["embedding"], vector) > 0.995
        assert np.linalg.norm(each["embedding"]) == pytest.approx(1, abs=1e-5)
    assert cosine(expected[0], expected[1]) < 0.98
    assert [each["truncated"] for each in answer["results"]] == [False] * 4 + [True]
    assert answer["warnings"] == ["1 of the texts had to be cut, to 48 tokens."]


@pytest.mark.slow
def test_the_shortest_graph_that_fits_is_taken(embedder, monkeypatch):
    from inlay.backends.loader import LoadedComponent

    taken = []
    run = LoadedComponent.run
    monkeypatch.setattr(LoadedComponent, "run", lambda self, inputs: taken.append(self.name) or run(self, inputs))
    with inlay.Session(embedder[0]["output"]) as session:
        assert [session.predict("a " * count)["tokens"] for count in (0, 30, 31)] == [2, 32, 33]
        for item in (None, ["a", "b"], b"a"):
            with pytest.raises(InputError, match="the model takes a str"):
                session.predict(item)
    assert taken == ["tokens_32", "tokens_32", "tokens_48"]


@pytest.mark.slow
def test_verify_runs_every_length_and_keeps_the_users_text_as_text(embedder, tmp_path):
    (tmp_path / "lines.txt").write_text("<b>good</b>\nthe river\nnot bad\n")
    page = tmp_path / "page.html"
    report = cli_json("verify", embedder[0]["output"], "--input", tmp_path / "lines.txt", "--html", page)
    assert {each["graph"] for each in report["outputs"]} == {"tokens_32", "tokens_48"}
    assert (report["verdict"], report["task"]["value"] > 0.99) == ("good", True)
    assert "&lt;b&gt;good" in page.read_text()
    assert "<b>" not in page.read_text()
    assert inlay.verify(embedder[0]["output"]).data == "the built-in text"


@pytest.mark.slow
def test_openais_client_gets_embeddings(embedder):
    openai = pytest.importorskip("openai")
    report, expected = embedder
    command = [*INLAY, "serve", report["output"], "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = openai.OpenAI(base_url=server.stdout.readline().split()[-1], api_key="none", max_retries=0)
            answer = client.embeddings.create(model="embedder", input=TEXTS)  # which asks for base64
            assert [each.index for each in answer.data] == list(range(len(TEXTS)))
            assert min(map(cosine, (each.embedding for each in answer.data), expected)) > 0.995
            one = {
                form: client.embeddings.create(model="x", input=TEXTS[0], encoding_format=form)
                for form in ("float", "base64")
            }
            decoded = np.frombuffer(base64.b64decode(one["base64"].data[0].embedding), "<f4")
            assert one["float"].data[0].embedding == answer.data[0].embedding == decoded.tolist()
            assert one["float"].usage.prompt_tokens == 7
            for words, asked in (
                ("send text", {"input": [[1, 2]]}),
                ("1 to 2,048", {"input": []}),
                ("24 dim", {"input": "a", "dimensions": 25}),
            ):
                with pytest.raises(openai.BadRequestError, match=words):
                    client.embeddings.create(model="embedder", **asked)
            with pytest.raises(openai.BadRequestError, match="use /v1/embeddings"):
                client.completions.create(model="embedder", prompt="a")
        finally:
            server.terminate()


@pytest.mark.slow
def test_a_folder_of_onnx_is_a_task_without_pytorch(embedder, tmp_path, monkeypatch):
    report, expected = embedder
    folder = shutil.copytree(report["model"], tmp_path / "model")
    source = find_pretrained(str(folder), None)
    opened = open_model(source, Wanted(takes="text", outputs=("features",)))
    (folder / "model.safetensors").unlink()
    (folder / "onnx").mkdir()
    pytest.importorskip("onnx_ir").save(opened.model, folder / "onnx/model.onnx")
    monkeypatch.setattr(export.resources, "installed_version", lambda name: None)

    result = build(folder, tmp_path / "bundle", context_length=16)
    assert (result.task.name, result.verdict) == ("text-embedding", "good")
    with inlay.Session(tmp_path / "bundle") as session:
        assert cosine(session.predict(TEXTS[1])["embedding"], expected[1]) > 0.995
    assert inlay.verify(tmp_path / "bundle").verdict == "good"
    # With shapes, or by the name of the file, it is plain tensors unless the task is named.
    assert build(folder, tmp_path / "bundle", shape="sequence=16").task is None
    assert build(folder / "onnx/model.onnx", tmp_path / "bundle", task="text-embedding", context_length=16).task
    with pytest.raises(inlay.VendorError, match=r'PyTorch model.*\n.*pip install "\.\[torch\]"'):
        build(report["model"], tmp_path / "bundle")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task": "poetry"}, 'there is no task "poetry"'),
        ({"task": "object-detection"}, "preprocessor_config.json"),
        ({"context_length": 4096}, "cannot take 4,096 tokens"),
        ({"calibration": "missing.txt"}, "missing.txt"),
    ],
)
def test_bad_options_are_refused_before_the_export(options, words, embedder, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_whole_answer", None)
    with pytest.raises(InputError, match=words):
        build(embedder[0]["model"], tmp_path / "bundle", **options)


@pytest.mark.slow
def test_a_text_classifier(tmp_path):
    _, transformers = models.libraries()
    model = models.bert(tmp_path / "model", "BertForSequenceClassification", **models.labels("no", "maybe", "yes"))
    (tmp_path / "lines.txt").write_text("\n".join(f"{TEXTS[n % 4]} {n} {TEXTS[n // 4]}" for n in range(16)))
    result = build(model, tmp_path / "bundle", calibration=tmp_path / "lines.txt")
    assert (result.task.name, result.verdict) == ("text-classification", "good")
    library = transformers.pipeline("text-classification", str(model), top_k=None, truncation=True)
    with inlay.Session(tmp_path / "bundle") as session:
        for item in (*TEXTS, (TEXTS[4], TEXTS[0])):
            (expected,) = library([item if isinstance(item, str) else {"text": item[0], "text_pair": item[1]}])
            ours, theirs = (
                {each["label"]: each["score"] for each in top} for top in (session.predict(item)["top"], expected)
            )
            assert ours == pytest.approx(theirs, abs=0.06)


@pytest.mark.slow
def test_a_tagger(tmp_path):
    _, transformers = models.libraries()
    model = models.bert(
        tmp_path / "model", "BertForTokenClassification", **models.labels("O", "B-LOC", "I-LOC", "B-PER")
    )
    result = build(model, tmp_path / "bundle", precision="fp16")
    assert (result.task.name, result.verdict) == ("token-classification", "good")
    library = transformers.pipeline("token-classification", str(model), aggregation_strategy="first")
    found = 0
    with inlay.Session(tmp_path / "bundle") as session:
        for text in TEXTS[:4]:
            ours = session.predict(text)["entities"]
            theirs = [(each["entity_group"], each["start"], each["end"]) for each in library(text)]
            assert [(each["label"], each["start"], each["end"]) for each in ours] == theirs
            assert all(each["text"] == text[each["start"] : each["end"]] for each in ours)
            found += len(ours)
    assert found > 3


@pytest.mark.slow
def test_a_reranker(tmp_path):
    model = models.bert(tmp_path / "model", "BertForSequenceClassification", num_labels=1)
    result = build(model, tmp_path / "bundle")
    assert (result.task.name, result.verdict) == ("reranking", "good")
    pairs = [("good film", text.strip()) for text in TEXTS]
    (tmp_path / "pairs.tsv").write_text("\n".join(map("\t".join, pairs)))
    ours = [
        each["score"] for each in cli_json("run", tmp_path / "bundle", "--input", tmp_path / "pairs.tsv")["results"]
    ]
    assert ours == pytest.approx(
        pytest.importorskip("sentence_transformers").CrossEncoder(str(model)).predict(pairs), abs=0.04
    )
    (tmp_path / "pairs.tsv").write_text("a query alone")
    assert "has no tab" in cli("run", tmp_path / "bundle", "--input", tmp_path / "pairs.tsv").stderr
    (tmp_path / "pairs.tsv").write_text("a query\ta passage\t0.5")
    assert "has 3 columns" in cli("run", tmp_path / "bundle", "--input", tmp_path / "pairs.tsv").stderr


@pytest.mark.slow
def test_no_code_or_pickle_of_a_repository_is_run(tmp_path):
    model = models.bert(tmp_path / "model")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"architectures": ["OwnModel"], "model_type": "own", "auto_map": {"AutoConfig": "custom.OwnConfig"}}
    edit_json(model / "config.json", lambda config: config.update(own))
    with pytest.raises(InputError, match="needs code from its repository"):
        build(model, tmp_path / "bundle")
    (model / "model.safetensors").rename(model / "pytorch_model.bin")
    with pytest.raises(InputError, match="no pickled ones"):
        build(model, tmp_path / "bundle")
    assert not (tmp_path / "ran").exists()
