"""Every stock module and setting of sentence-transformers gives the library's result, or is refused by name."""

import importlib
import inspect
import json
import shutil

import numpy as np
import pytest

from inlay import InputError
from inlay.load.models import sentence_modules
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasks.reranking import TASK as RERANKER
from inlay.tasks.text_embedding import TASK as EMBEDDER
from tests.support import published_models, text_models
from tests.support.folders import edit_json
from tests.support.lazy import LazyModule

torch = LazyModule("torch")
transformers = LazyModule("transformers")
library = LazyModule("sentence_transformers")
modules = LazyModule("sentence_transformers.sentence_transformer.modules")

WIDTH = text_models.WIDTH
TEXTS = ["The Film is good [MASK]", "Café 東京", "the river is bad " * 12]
MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
POOLING_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
PROMPTS = {"prompts": {"query": "query: ", "passage": "the film ", "none": None}}


def bert(folder, kind, **config):
    torch.manual_seed(0)
    sizes = published_models.TRANSFORMER | {"hidden_size": WIDTH, "max_position_embeddings": 32, "vocab_size": 512}
    model = getattr(transformers, kind)(transformers.BertConfig(**sizes, initializer_range=0.3, **config)).eval()
    text_models.write_model(folder, settings={"do_lower_case": False, "model_max_length": 24})
    model.save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return folder, bert(folder, "BertModel")


def saved(folder, encoder, later=(), edits=()):
    steps = [modules.Transformer(str(encoder[0])), modules.Pooling(WIDTH), *later]
    for step in later:
        for weight in step.parameters():
            torch.nn.init.normal_(weight, std=0.4)
    library.SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    return edited(text_models.write_graph(folder), edits)


def edited(folder, edits):
    for name, changes in dict(edits).items():
        if name == POOLING and "pooling_mode" not in changes and any("pooling_mode" in key for key in changes):
            edit_json(folder / name, lambda config: config.pop("pooling_mode"))
        edit_json(folder / name, lambda config, changes=changes: config.update(changes))
    return folder


def our_answer(reader, model, item, prompt_name, output="last_hidden_state"):
    """Through Inlay's encoder and head, with the library's model between them."""
    _, encoder, head = reader
    (window,) = encoder.windows(item, ItemOptions(prompt_name))
    inputs = {name: torch.tensor(array) for name, array in window.arrays.items() if not name.startswith("#")}
    with torch.no_grad():
        outputs = {output: model(**inputs)[output].numpy()}
    return head.answer(window, head.read(window.arrays, outputs))


def assert_same_vectors(folder, model):
    reader = text_models.read(EMBEDDER, folder)
    theirs = library.SentenceTransformer(str(folder), device="cpu")
    assert reader[1].prompts == theirs.prompts
    for prompt_name in (None, *theirs.prompts):
        for text in TEXTS:
            expected = theirs.encode(text, prompt_name=prompt_name)
            ours = our_answer(reader, model, text, prompt_name)["embedding"]
            np.testing.assert_allclose(ours, expected, atol=1e-4, err_msg=f"{prompt_name}: {text}")


def stock_modules():
    found = {}
    for package in ("base", "sentence_transformer", "cross_encoder", "sparse_encoder", "multi_vector_encoder"):
        for name, kind in vars(importlib.import_module(f"sentence_transformers.{package}.modules")).items():
            if inspect.isclass(kind) and issubclass(kind, modules.Module) and not inspect.isabstract(kind):
                found[name] = kind
    return found


@pytest.mark.slow
def test_every_stock_module_gives_the_librarys_vector_or_is_refused(encoder, tmp_path, capsys):
    arguments = {"Dense": (WIDTH, 8), "LayerNorm": (WIDTH,), "Normalize": (), "Dropout": ()}
    plain = saved(tmp_path / "plain", encoder)
    assert_same_vectors(plain, encoder[1])
    matched = ["Transformer", "Pooling"]
    refused = []
    for name, kind in stock_modules().items():
        if name in arguments:
            assert_same_vectors(saved(tmp_path / name, encoder, [kind(*arguments[name])]), encoder[1])
            matched.append(name)
        elif name not in matched:
            listed = json.loads((plain / "modules.json").read_text())
            folder = shutil.copytree(plain, tmp_path / name)
            for place in range(3):
                entry = {"path": "", "type": f"{kind.__module__}.{kind.__name__}"}
                text_models.write_files(folder, {"modules.json": [*listed[:place], entry, *listed[place:]]})
                with pytest.raises(InputError, match=kind.__name__):
                    text_models.read(EMBEDDER, folder)
            refused.append(name)
    with capsys.disabled():
        print(f"\nmodules of sentence-transformers: {len(matched)} matched, {len(refused)} refused")
    assert len(matched) == 6
    assert "Router" in refused


def test_every_key_that_a_followed_module_saves_is_known():
    ours = {
        modules.Transformer: sentence_modules.TransformerModule,
        modules.Pooling: sentence_modules.PoolingModule,
        modules.Dense: sentence_modules.DenseModule,
        modules.Normalize: sentence_modules.NormalizeModule,
        modules.LayerNorm: sentence_modules.LayerNormModule,
    }
    for kind, config in ours.items():
        assert set(kind.config_keys) <= set(config.model_fields), kind


def test_every_pooling_mode_of_the_library_is_tried():
    assert list(modules.Pooling.POOLING_MODES) == POOLING_MODES


@pytest.mark.slow
def test_dense_layers_with_each_activation_and_with_residuals(encoder, tmp_path):
    nn = torch.nn
    later = [
        modules.Dense(WIDTH, WIDTH, use_residual=True),
        modules.Dense(WIDTH, 12, use_residual=True, bias=False, activation_function=nn.GELU()),
        modules.Dropout(),
        *(modules.Dense(12, 12, activation_function=kind()) for kind in (nn.SiLU, nn.ReLU, nn.Sigmoid, nn.Identity)),
        modules.Normalize(),
    ]
    folder = saved(tmp_path, encoder, later, {MODEL: {"truncate_dim": 5}})
    edit_json(
        folder / "2_Dense/config.json", lambda config: [config.pop(key) for key in ("activation_function", "bias")]
    )
    assert_same_vectors(folder, encoder[1])


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    "edits",
    [
        {MODEL: PROMPTS | {"default_prompt_name": "passage"}},
        {MODEL: PROMPTS, POOLING: {"pooling_mode": POOLING_MODES}},
        {MODEL: PROMPTS, POOLING: {"pooling_mode": POOLING_MODES, "include_prompt": False}},
        {POOLING: {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}},
        {POOLING: {"pooling_mode_max_tokens": False}},
        {TRANSFORMER: {"max_seq_length": 12, "do_lower_case": True}},
        {TRANSFORMER: {"max_seq_length": 30}},
        {TRANSFORMER: {"max_seq_length": 12, "tokenizer_args": {"model_max_length": 9, "truncation_side": "left"}}},
        {TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 10}}, "model_args": {"dtype": "float32"}}},
    ],
)
def test_a_setting_gives_the_librarys_vector(edits, encoder, tmp_path):
    assert_same_vectors(saved(tmp_path, encoder, edits=edits), encoder[1])


@pytest.mark.slow
def test_without_modules_the_other_files_are_not_read_as_the_library_reads_none(encoder, tmp_path):
    folder = saved(tmp_path, encoder, edits={MODEL: PROMPTS | {"default_prompt_name": "query", "truncate_dim": 4}})
    (folder / "modules.json").unlink()
    assert_same_vectors(folder, encoder[1])


@pytest.fixture(scope="module")
def with_dense(encoder, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("dense"), encoder, [modules.Dense(WIDTH, 8)])


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        *((file, {"a_new_key": 1}, "a_new_key") for file in (MODEL, TRANSFORMER, POOLING, "2_Dense/config.json")),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"default_prompt_name": "missing"}, "default_prompt_name"),
        (TRANSFORMER, {"query_length": 8}, "query_length"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 0}}, "num_hidden_layers"),
        (TRANSFORMER, {"processor_kwargs": {"do_lower_case": True}}, "do_lower_case"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (TRANSFORMER, {"modality_config": {"message": {}}}, "message"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Softplus"}, "activation_function"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"use_residual": True}, "does not hold the weights"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(file, changes, named, with_dense, tmp_path):
    folder = edited(shutil.copytree(with_dense, tmp_path / "model"), {file: changes})
    with pytest.raises(InputError, match=named):
        text_models.read(EMBEDDER, folder)


@pytest.mark.slow
def test_a_cross_encoder_has_its_activation_and_its_prompts(tmp_path):
    model = bert(tmp_path / "bert", "BertForSequenceClassification", num_labels=1)
    folder = tmp_path / "model"
    library.CrossEncoder(str(tmp_path / "bert"), device="cpu").save(str(folder), create_model_card=False)
    text_models.write_graph(folder, "scores", np.ones((512, 1)))
    pair = (TEXTS[0], TEXTS[2])
    for changes in ({}, PROMPTS | {"default_prompt_name": "query", "activation_fn": "torch.nn.Identity"}):
        reader = text_models.read(RERANKER, edited(folder, {MODEL: changes}))
        theirs = library.CrossEncoder(str(folder), device="cpu")
        for prompt_name in (None, *theirs.prompts):
            expected = theirs.predict([pair], prompt_name=prompt_name).item()
            assert our_answer(reader, model, pair, prompt_name, "logits")["score"] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="LogSigmoid"):
        text_models.read(RERANKER, edited(folder, {MODEL: {"activation_fn": "torch.nn.LogSigmoid"}}))
