"""A build is held to the model's own library, so that a fault in one of Inlay's readers is in its verdict."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import inlay
from inlay import InputError, resources
from inlay.load.media.preprocessing import Preprocessing
from inlay.models.tokenizer import Tokenizer
from inlay.models.tokenizer.encoder import EncoderTokenizer
from inlay.tasklib.modalities.text.encoder import TextEncoder
from inlay.tasklib.prediction import library_answers
from inlay.tasks.object_detection.queries import Queries
from inlay.tasks.text_embedding.pooling import Pooling
from inlay.tasks.token_classification import Entities
from tests.support import onnx_vision, tiny
from tests.support import published_models as models
from tests.support.folders import edit_json
from tests.support.language_models import build as build_decoder

pytestmark = pytest.mark.skipif(not resources.installed_version("transformers"), reason='needs the "torch" extra')

VIT = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}


def build(model, folder, **options):
    return models.build(model, folder / "bundle", precision="fp16", **options)


def findings(result):
    return json.loads(Path(result.output, "inlay.json").read_bytes())["findings"]


def alter_head(monkeypatch, head, change):
    """Have the head misread the model's files."""
    read = head.of

    def misread(_cls, model):
        right = read(model)
        return right.model_copy(update=change(right))

    monkeypatch.setattr(head, "of", classmethod(misread))


@pytest.fixture
def children(monkeypatch):
    """The processes that are started to ask a library."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, command, *arguments, **options):
            super().__init__(command, *arguments, **options)
            if "inlay.load.pytorch.child.answering" in command:
                started.append(self)

    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return models.photos(tmp_path_factory.mktemp("photos") / "calibration", 8)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """An ONNX file, with no weights of PyTorch's."""
    return onnx_vision.model_folder(tmp_path_factory.mktemp("classifier"), VIT, config={"model_type": "vit"})


@pytest.fixture
def wrong_mean(monkeypatch):
    array = Preprocessing.array
    monkeypatch.setattr(Preprocessing, "array", lambda how, *rest: array(how.model_copy(update={"mean": 0.49}), *rest))


@pytest.mark.slow
def test_a_right_classifier_stays_good_and_a_second_build_asks_nothing(classifier, photos, children, tmp_path):
    first = build(classifier, tmp_path, calibration=photos)
    assert first.verdict == "good"
    assert "the pixels and answers are those of transformers, for 11 photos" in first.verdict_reason
    asked = len(children)
    again = build(shutil.copytree(classifier, tmp_path / "moved"), tmp_path / "again", calibration=photos)
    assert (again.verdict_reason, len(children)) == (first.verdict_reason, asked)


@pytest.mark.slow
def test_a_wrong_mean_is_found_though_no_label_changes_and_verify_keeps_it(classifier, photos, wrong_mean, tmp_path):
    result = build(classifier, tmp_path, calibration=photos)
    assert result.verdict == "doubtful"
    assert "The pixels differ from those of transformers" in result.verdict_reason
    assert "label agreement with the library is 100%" in result.verdict_reason
    verified = inlay.verify(result.output, input=photos)
    assert (verified.verdict, verified.verdict_reason) == ("doubtful", result.verdict_reason)
    # The bundle's recipe spells out the same preprocessing, which does not make it the user's choice.
    assert inlay.build(recipe=f"{result.output}/recipe.toml", output=tmp_path / "again").verdict == "doubtful"


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "verdict"), [(0.49, "good"), ([1.5, -1, 0.5], "doubtful")])
def test_a_users_own_preprocessing_is_no_fault_but_its_cost_is_measured(mean, verdict, classifier, photos, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'[images]\nresize = "stretch"\nmean = {mean}\nstd = 0.5\n')
    result = build(classifier, tmp_path, calibration=photos, recipe=tmp_path / "recipe.toml")
    assert result.verdict == verdict
    assert "With the recipe's [images], which gives other pixels than transformers" in result.verdict_reason


@pytest.mark.slow
def test_a_named_onnx_file_and_a_photo_whose_name_is_not_utf8_are_compared(classifier, photos, monkeypatch, tmp_path):
    renamed = shutil.copytree(photos, tmp_path / "photos")
    (renamed / "0.png").rename(renamed / os.fsdecode("café.png".encode("latin-1")))
    monkeypatch.chdir(classifier)
    result = build("model.onnx", tmp_path, calibration=renamed, task="image-classification")
    assert "the pixels and answers are those of transformers, for 11 photos" in result.verdict_reason


@pytest.mark.slow
def test_with_no_library_nothing_is_claimed(classifier, photos, wrong_mean, children, monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "installed_version", lambda _package: None)
    result = build(classifier, tmp_path, calibration=photos)
    assert (result.verdict, findings(result), children) == ("good", [], [])


@pytest.mark.slow
def test_a_library_that_cannot_load_the_model_is_named_and_runs_none_of_its_code(classifier, photos, tmp_path):
    model = shutil.copytree(classifier, tmp_path / "model")
    remote = {"model_type": "homemade", "auto_map": {"AutoConfig": "homemade.Config"}}
    edit_json(model / "config.json", lambda config: config.update(remote))
    (model / "homemade.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = build(model, tmp_path, calibration=photos)
    assert result.verdict == "good"
    assert "Nothing was compared with the model's library, as transformers failed: ValueError" in result.verdict_reason
    assert str(tmp_path) not in result.verdict_reason
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_check_asks_nothing_and_a_failed_build_ends_its_child(classifier, children, empty_cache, monkeypatch, tmp_path):
    inlay.check(classifier, target=models.TARGET)
    assert children == []

    def fail(*_arguments):
        raise InputError("the planted failure.", "none")

    monkeypatch.setattr("inlay.pipeline.steps.build_models", fail)
    with pytest.raises(InputError, match="planted"):
        build(classifier, tmp_path)
    (child,) = children
    assert child.returncode not in (None, 0)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    """Its library keeps each photo's aspect. Its boxes depend on that, as the graph adds up over the pixels."""
    folder = tmp_path_factory.mktemp("detector")
    graph = """
        <ir_version: 10, opset_import: ["" : 21]>
        detector (float[1, 3, height, width] pixel_values) => (float[1, 1, 3] logits, float[1, 1, 4] pred_boxes)
        <int64[3] axes = {1, 2, 3}, float[1, 1, 4] growth = {0, 0, 0.0002, 0.0002},
         float[1, 1, 4] centre = {0.5, 0.5, 0, 0}, float[1, 1, 3] sure = {4, 0, 3}, float zero = {0}, float one = {1}> {
            nothing = Mul(pixel_values, zero)
            ones = Add(nothing, one)
            area = ReduceSum<keepdims = 0>(ones, axes)
            sides = Mul(area, growth)
            pred_boxes = Add(sides, centre)
            no_area = Mul(area, zero)
            logits = Add(no_area, sure)
        }"""
    onnx.save(onnx.parser.parse_model(graph), folder / "model.onnx")
    models.write_json(folder / "config.json", {"architectures": ["YolosForObjectDetection"], "model_type": "yolos"})
    size = {"shortest_edge": 16, "longest_edge": 64}
    models.write_json(folder / "preprocessor_config.json", {"image_processor_type": "DetrImageProcessor", "size": size})
    return folder


def photos_of(folder, sizes):
    folder.mkdir()
    for number, size in enumerate(sizes):
        models.photo(number, size).save(folder / f"{number}.png")
    return folder


@pytest.mark.slow
def test_a_fixed_size_that_loses_a_quarter_of_the_boxes_is_not_good(detector, tmp_path):
    mixed = photos_of(tmp_path / "photos", [(64, 32)] * 6 + [(32, 32)] * 2)
    result = build(detector, tmp_path, calibration=mixed)
    assert result.verdict == "doubtful"
    assert "With every photo at 32x16, where transformers takes other sizes" in result.verdict_reason
    assert [finding["metric"] for finding in findings(result) if finding["verdict"] != "good"] == ["box agreement"]
    assert inlay.verify(result.output, input=mixed).verdict == "doubtful"


@pytest.fixture(scope="module")
def nearly_alike(tmp_path_factory):
    return photos_of(tmp_path_factory.mktemp("photos") / "calibration", [(64, 32)] * 6 + [(66, 32)] * 2)


@pytest.mark.slow
def test_a_fixed_size_that_loses_no_box_is_good(detector, nearly_alike, tmp_path):
    result = build(detector, tmp_path, calibration=nearly_alike)
    assert result.verdict == "good"
    assert "box agreement with it is 100%, over 8 photos" in result.verdict_reason


@pytest.mark.slow
def test_no_object_taken_for_a_label_is_found(detector, nearly_alike, monkeypatch, tmp_path):
    alter_head(monkeypatch, Queries, lambda head: {"has_no_object": False, "labels": (*head.labels, "LABEL_2")})
    result = build(detector, tmp_path, calibration=nearly_alike)
    assert result.verdict == "wrong"
    assert "The pixels are those of transformers, but the answer differs" in result.verdict_reason


def onnx_text_model(folder, architecture, output, shape, last_nodes, *, length="tokens", has_a_layer=False, **config):
    """A table of embeddings, whose masked `rows` are `states`, and then the `last_nodes`."""
    layer = "MatMul(embedded, matrix)" if has_a_layer else "Identity(embedded)"
    tokenizer = models.tokenizer()
    tokenizer.save_pretrained(folder)
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        text (int64[1, {length}] input_ids, int64[1, {length}] attention_mask) => (float{shape} {output})
        <int64[1] last = {{2}}, int64[1] positions = {{1}}> {{
            embedded = Gather(table, input_ids)
            rows = {layer}
            mask = Cast<to = 1>(attention_mask)
            column = Unsqueeze(mask, last)
            states = Mul(rows, column)
            {output} = {last_nodes}
        }}""")
    width = int(shape.rstrip("]").split(",")[-1])
    table = np.random.default_rng(0).normal(0, 0.3, (len(tokenizer), width)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    if has_a_layer:
        model.graph.initializer.append(onnx.numpy_helper.from_array(table[-width:], "matrix"))
    onnx.save(model, folder / "model.onnx")
    settings = {"architectures": [architecture], "model_type": "bert", "vocab_size": len(tokenizer), **config}
    models.write_json(folder / "config.json", settings)
    return folder


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Weights of PyTorch's, with two poolings, a dense layer and a named prompt. Its library reads 48 tokens."""
    folder = models.sentence_transformer(tmp_path_factory.mktemp("embedder") / "model")
    edit_json(folder / "config_sentence_transformers.json", lambda config: config.update(prompts={"query": "good: "}))
    return folder


@pytest.mark.slow
def test_a_right_embedder_stays_good_and_says_that_it_was_compared(embedder, tmp_path):
    result = build(embedder, tmp_path)
    assert result.verdict == "good"
    assert "the tokens and answers are those of sentence-transformers, for 13 items" in result.verdict_reason


@pytest.mark.compiler
def test_a_lost_lower_casing_is_found_in_the_tokens(embedder, monkeypatch, tmp_path):
    load = EncoderTokenizer.__init__

    def keep_case(tokenizer, definition, *rest):
        document = json.loads(definition)
        document["normalizer"]["lowercase"] = False
        load(tokenizer, json.dumps(document), *rest)

    monkeypatch.setattr(EncoderTokenizer, "__init__", keep_case)
    result = build(embedder, tmp_path)
    assert result.verdict in ("doubtful", "wrong")
    assert "The tokens differ from those of sentence-transformers" in result.verdict_reason


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "how"), [(0, "has 64 numbers, and the library's 24"), (1, "whose length is 1")])
def test_a_lost_module_is_found_in_the_answer(kept, how, embedder, monkeypatch, tmp_path):
    """Without its normalization, the vector's cosine with the library's is still 1."""
    alter_head(monkeypatch, Pooling, lambda head: {"steps": head.steps[:kept]})
    result = build(embedder, tmp_path)
    assert result.verdict == ("doubtful" if kept else "wrong")
    assert "The tokens are those of sentence-transformers, but the answer differs" in result.verdict_reason
    assert how in result.verdict_reason


@pytest.mark.slow
def test_a_lost_prompt_is_found(embedder, monkeypatch, tmp_path):
    monkeypatch.setattr(TextEncoder, "with_prompt", lambda encoder, _name: encoder)
    assert 'with the prompt "query", the ids from token 1' in build(embedder, tmp_path).verdict_reason


@pytest.mark.slow
def test_a_text_that_the_library_reads_more_of_may_be_refused_but_not_cut(embedder, monkeypatch, tmp_path):
    assert build(embedder, tmp_path, context_length=32).verdict == "good"
    monkeypatch.setattr(TextEncoder, "windows", lambda encoder, item, _options: [encoder.encode(item)])
    result = build(embedder, tmp_path, context_length=32)
    assert result.verdict != "good"
    assert "at 32 tokens, and the library reads" in result.verdict_reason


@pytest.mark.slow
def test_a_bundle_may_be_asked_to_read_more_than_the_library(embedder, tmp_path):
    result = build(embedder, tmp_path, context_length=64)
    assert result.verdict == "good"
    assert "the tokens and answers are those of sentence-transformers" in result.verdict_reason


@pytest.mark.slow
def test_an_onnx_tagger_of_a_fixed_length_is_compared(monkeypatch, tmp_path):
    labels = models.labels("O", "B-PER", "I-PER", "B-LOC")
    model = onnx_text_model(
        tmp_path / "model",
        "BertForTokenClassification",
        "logits",
        "[1, 48, 4]",
        "Identity(states)",
        length=48,
        **labels,
    )
    assert "the tokens and answers are those of transformers" in build(model, tmp_path).verdict_reason
    alter_head(monkeypatch, Entities, lambda head: {"labels": head.labels[::-1]})
    result = build(model, tmp_path)
    assert result.verdict == "wrong"
    assert "and the library tags it" in result.verdict_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "reduction", "words"),
    [
        ("abc", "ReduceSum", "the tokens and answers are those of transformers, for 14 items"),
        ("a", "ReduceSum", "the tokens and answers are those of sentence-transformers, for 11 items"),
        ("abc", "ReduceMean", "an ONNX file that lets padding count"),
    ],
)
def test_onnx_classifiers_and_rerankers_are_compared(labels, reduction, words, tmp_path):
    pooling = f"{reduction}<keepdims = 0>(states, positions)"
    shape = f"[1, {len(labels)}]"
    kind = "BertForSequenceClassification"
    model = onnx_text_model(tmp_path / "model", kind, "logits", shape, pooling, **models.labels(*labels))
    result = build(model, tmp_path)
    assert words in result.verdict_reason
    assert (result.verdict == "good") == (reduction == "ReduceSum")


def quantize_dynamically(folder):
    quantization.quantize_dynamic(folder / "model.onnx", folder / "model.onnx", op_types_to_quantize=["MatMul"])
    assert "DynamicQuantizeLinear" in {node.op_type for node in onnx.load(folder / "model.onnx").graph.node}
    return folder


def quantized_embedder(folder, last_nodes, length="tokens"):
    shape = f"[1, {length}, 32]"
    onnx_text_model(folder, "BertModel", "last_hidden_state", shape, last_nodes, length=length, has_a_layer=True)
    return quantize_dynamically(folder)


@pytest.mark.slow
@pytest.mark.parametrize("length", ["tokens", 48])
def test_the_rounding_of_a_quantized_embedder_is_no_difference_but_a_misread_head_is(length, monkeypatch, tmp_path):
    model = quantized_embedder(tmp_path / "model", "Identity(states)", length)
    result = build(model, tmp_path)
    assert result.verdict == "good"
    assert "the tokens and answers are those of transformers" in result.verdict_reason
    answer = Pooling.answer

    def longer(head, item, reading):
        return answer(head, item, reading * 1.01)

    monkeypatch.setattr(Pooling, "answer", longer)
    assert "but the answer differs" in build(model, tmp_path).verdict_reason


@pytest.mark.slow
def test_a_quantized_file_that_lets_padding_count_is_found(tmp_path):
    model = quantized_embedder(tmp_path / "model", "CumSum<reverse = 1>(rows, positions)")
    result = build(model, tmp_path)
    assert result.verdict == "wrong"
    assert "an ONNX file that lets padding count" in result.verdict_reason


@pytest.mark.slow
@pytest.mark.parametrize("pixels", [None, "rgb8"])
def test_the_rounding_of_a_quantized_classifier_is_no_difference(pixels, classifier, photos, monkeypatch, tmp_path):
    # One small layer's rounding would pass for that of floats.
    monkeypatch.setattr(library_answers, "_ROUNDING", 1e-5)
    model = quantize_dynamically(shutil.copytree(classifier, tmp_path / "model"))
    result = build(model, tmp_path, calibration=photos, pixels=pixels)
    assert result.verdict == "good"
    assert "those of transformers" in result.verdict_reason


@pytest.mark.slow
def test_an_onnx_file_that_is_older_than_the_weights_beside_it_is_found(tmp_path):
    model = onnx_text_model(tmp_path / "model", "BertModel", "last_hidden_state", "[1, tokens, 32]", "Identity(states)")
    assert "the tokens and answers are those of transformers" in build(model, tmp_path).verdict_reason
    models.bert(model)
    result = build(model, tmp_path)
    assert result.verdict == "wrong"
    assert "older than its weights" in result.verdict_reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["clip", "timm"])
def test_weights_of_pytorchs_are_compared(name, photos, tmp_path):
    if name == "timm":
        models.timm_model(tmp_path / "model")
    else:
        models.vision_model(name, tmp_path / "model")
    (finding,) = findings(build(tmp_path / "model", tmp_path, calibration=photos))
    assert finding["reason"].startswith("In float, the pixels and answers are those of")
    assert finding["reason"].endswith("for 11 photos.")


@pytest.mark.slow
def test_language_models_with_one_tokenizer_share_the_librarys_reply(built, children, tmp_path):
    assert "The tokens of 4 prompts are those of transformers." in built.verdict_reason
    other = tiny.write_model(tmp_path / "model", tiny.config(num_hidden_layers=1), seed=1)
    assert "The tokens of 4 prompts are those of transformers." in build_decoder(other, tmp_path / "b").verdict_reason
    assert children == []


@pytest.mark.slow
def test_a_template_that_gives_the_date_is_compared(tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.config(num_hidden_layers=1))
    template = "{{ strftime_now('%d %B %Y') }}{% for message in messages %} {{ message.content }}{% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    assert "The tokens of 4 prompts are those of" in build_decoder(model, tmp_path / "bundle").verdict_reason


@pytest.mark.slow
def test_a_language_models_wrong_prompt_is_found_and_verify_keeps_it(model, monkeypatch, tmp_path):
    with monkeypatch.context() as planted:
        planted.setattr(Tokenizer, "opening", [5])
        result = build_decoder(model, tmp_path / "bundle")
    assert result.verdict == "doubtful"
    assert "The tokens of a plain text differ from those of transformers: from token 0" in result.verdict_reason
    assert inlay.verify(result.output, tokens=32).verdict == "doubtful"
