"""Folders written by the real onnxruntime-genai model builder, as a source."""

import json
import random
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import inlay
from inlay.load.models.llm import open_llm
from inlay.pipeline.export import export
from tests.support import tiny
from tests.support.families import LLAMA3, longrope
from tests.support.folders import edit_json, snapshot
from tests.support.genai import genai_answers, inlay_answers
from tests.support.language_models import CONTEXT, build, random_tokens
from tests.support.lazy import LazyModule
from tests.support.logits import bundle_logits, transformers_mixed_logits, worst_sqnr

builder = LazyModule("onnxruntime_genai.models.builder")

TOKENS = random_tokens(CONTEXT)
TIED = tiny.config("llama", tie_word_embeddings=True, rope_scaling=LLAMA3)
PHI = tiny.config("phi3", rope_scaling=longrope(8), original_max_position_embeddings=32)
QWEN3 = tiny.config("qwen3", head_dim=32)


def run_builder(folder, settings, precision="int4", provider="cpu", *options, change=None):
    model, output, cache = (
        tiny.write_model(folder / "model", settings, change=change),
        folder / "export",
        folder / "cache",
    )
    places = ("", str(model), str(output), precision, provider, str(cache))
    builder.create_model(*places, **builder.parse_extra_options(*places, ["hf_token=false", *options]))
    return output


def quiet_embedding(made):
    """Or a tied head would mostly repeat the last token."""
    made["model.embed_tokens.weight"] /= 8


def own_logits(folder):
    """The export's, on ONNX Runtime, with its CPU kernels told not to round activations to 8 bits."""
    model = onnx.load(folder / "model.onnx")
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0
    session, decoder = ort.InferenceSession(model.SerializeToString()), genai_config(folder)["model"]["decoder"]
    empty = np.zeros((1, decoder["num_key_value_heads"], 0, decoder["head_size"]), np.float32)
    feeds = {value.name: empty for value in session.get_inputs()}
    feeds |= {"input_ids": np.array([TOKENS]), "attention_mask": np.ones((1, len(TOKENS)), np.int64)}
    return session.run(["logits"], feeds)[0][0]


def genai_config(folder):
    return json.loads((folder / "genai_config.json").read_text())


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return run_builder(tmp_path_factory.mktemp("int4"), TIED, change=quiet_embedding)


@pytest.fixture
def int4(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "export")


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "least_sqnr"), [("gpu", 45), ("npu", 20)])
def test_an_int4_export_keeps_its_logits_and_runs_in_genai(int4, backend, least_sqnr, tmp_path):
    before, bundle = snapshot(int4), tmp_path / "bundle"
    assert build(int4, bundle, backend=backend).precision == {"gpu": "w4a16", "npu": "w8a16"}[backend]
    assert worst_sqnr(bundle_logits(bundle, TOKENS), own_logits(int4)) > least_sqnr
    assert inlay.verify(bundle, tokens=100, on="cpu").kl < {"gpu": 1e-4, "npu": 0.01}[backend]
    export(bundle, tmp_path / "cpu", "cpu")
    assert genai_answers(tmp_path / "cpu") == inlay_answers(bundle, "cpu")
    assert snapshot(int4) == before


def test_the_gpu_keeps_four_bit_weights_bit_for_bit(int4, tmp_path):
    def packed(path):
        nodes = [node for node in ir.load(path).graph if node.op_type == "MatMulNBits"]
        return [np.concatenate([node.inputs[i].const_value.numpy().ravel() for node in nodes]) for i in (1, 2)]

    build(int4, tmp_path / "bundle", backend="gpu")
    (codes, scales), (our_codes, our_scales) = map(
        packed, (int4 / "model.onnx", tmp_path / "bundle/portable/part0_decode.onnx")
    )
    np.testing.assert_array_equal(our_codes, codes)
    np.testing.assert_array_equal(our_scales, scales.astype(np.float16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "how"),
    [
        (TIED, ("fp32", "cpu", "prune_lm_head=true")),
        (TIED, ("fp16", "dml")),
        (tiny.config("llama", attention_bias=True, mlp_bias=True), ("fp32", "cpu", "fuse_mlp_gate_up=true")),
        (tiny.config("qwen2"), ("fp32", "cpu")),
        (QWEN3, ("fp32", "cpu")),
        (QWEN3, ("fp16", "cuda")),
        (tiny.config("mistral"), ("fp32", "cpu")),
        (PHI, ("fp32", "cpu")),
        ({**PHI, "original_max_position_embeddings": 128}, ("fp16", "dml")),
        ({**PHI, "partial_rotary_factor": 0.5, "hidden_size": 192}, ("fp32", "cpu")),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else " ".join(value),
)
def test_a_float_export_of_each_family_gives_the_original_model(settings, how, tmp_path):
    build(run_builder(tmp_path, settings, *how), tmp_path / "bundle", backend="gpu")
    expected = transformers_mixed_logits(tmp_path / "model", TOKENS)
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), expected) > 45
    if how[1] == "cpu":
        assert inlay.verify(tmp_path / "bundle", tokens=CONTEXT + 20).kl < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (("block_size=16",), "blocks of 16"),
        (("is_symmetric=false",), "asymmetric zero points"),
        (("matmul_mixed_precision=last_matmul:int8",), "8-bit weights"),
        (("op_types_to_quantize=MatMul/Gather",), None),
        (("nodes_to_exclude=/lm_head/MatMul",), None),
    ],
    ids=str,
)
def test_other_forms_of_weights_are_read_and_the_gpu_says_which_it_cannot_take(options, fault, tmp_path):
    folder = run_builder(tmp_path, tiny.config(), "int4", "cpu", *options)
    if fault:
        with pytest.raises(inlay.InputError, match=f"(?s){fault}; the GPU takes only.*--precision fp16"):
            build(folder, tmp_path / "bundle", backend="gpu")
    build(folder, tmp_path / "bundle", backend="gpu", precision="fp16" if fault else "auto")
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), own_logits(folder)) > 45


@pytest.mark.slow
def test_a_sliding_window_means_what_it_does_to_onnx_runtime(int4, tmp_path):
    def narrow(graph):
        for attribute in (a for node in graph.node for a in node.attribute if a.name == "local_window_size"):
            attribute.i = 11

    edit_model(narrow)(int4)
    build(int4, tmp_path / "bundle", backend="gpu")
    assert worst_sqnr(bundle_logits(tmp_path / "bundle", TOKENS), own_logits(int4)) > 45


@pytest.mark.slow
def test_the_users_other_settings_are_kept(int4, tmp_path):
    def tune(config):
        config["search"] |= {"temperature": 0.6, "repetition_penalty": 1.2}
        config["model"]["decoder"]["session_options"]["intra_op_num_threads"] = 1

    edit_json(int4 / "genai_config.json", tune)
    build(int4, tmp_path / "bundle", backend="gpu")
    theirs, ours = genai_config(int4), genai_config(tmp_path / "bundle")
    assert ours["search"] == {**theirs["search"], "max_length": CONTEXT}
    assert (ours["model"]["bos_token_id"], ours["model"]["pad_token_id"]) == (tiny.BOS, -1)
    assert ours["model"]["decoder"]["pipeline"][0]["prepare"]["session_options"]["intra_op_num_threads"] == 1


@pytest.mark.slow
def test_its_search_gives_the_sampling_defaults(int4, tmp_path):
    edit_json(int4 / "genai_config.json", lambda config: config["search"].update(do_sample=True, temperature=0.6))
    result = build(int4, tmp_path / "bundle", backend="gpu")
    assert not [warning for warning in result.warnings if "genai_config.json" in warning]
    with inlay.Session(tmp_path / "bundle") as session:
        assert session.sampling_defaults == {"temperature": 0.6, "top_k": 50, "top_p": 1, "min_p": 0}


def edit_model(change):
    def edit(folder):
        model = onnx.load(folder / "model.onnx", load_external_data=False)
        change(model.graph)
        (folder / "model.onnx").write_bytes(model.SerializeToString())

    return edit


def relocate(location):
    def change(graph):
        next(entry for entry in graph.initializer[0].external_data if entry.key == "location").value = location

    return edit_model(change)


def first(graph, op_type):
    return next(node for node in graph.node if node.op_type == op_type)


def set_attribute(op_type, name, value):
    def change(graph):
        next(a for a in first(graph, op_type).attribute if a.name == name).CopyFrom(
            onnx.helper.make_attribute(name, value)
        )

    return edit_model(change)


def declare(**settings):
    return lambda folder: edit_json(folder / "genai_config.json", lambda c: c["model"]["decoder"].update(settings))


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-50])


def link_out(folder):
    (folder / "model.onnx.data").rename(folder.parent / "elsewhere.data")
    (folder / "model.onnx.data").symlink_to(folder.parent / "elsewhere.data")


DAMAGE = {
    "missing data": (lambda folder: (folder / "model.onnx.data").unlink(), r"model\.onnx\.data is missing"),
    "short data": (cut("model.onnx.data"), r"model\.onnx\.data is short"),
    "data above": (relocate("../export/model.onnx.data"), "outside the model's folder"),
    "data above, on Windows": (relocate("..\\model.onnx.data"), "outside the model's folder"),
    "absolute data": (relocate("/model.onnx.data"), "outside the model's folder"),
    "linked data": (link_out, "outside the model's folder"),
    "model above": (declare(filename="../model.onnx"), "outside the model's folder"),
    "missing model": (declare(filename="other.onnx"), "other.onnx, which is not there"),
    "cut model": (cut("model.onnx"), "truncated"),
    "other layers": (declare(num_hidden_layers=3), '"num_hidden_layers": 3, and its model has 2'),
    "other heads": (declare(num_key_value_heads=6), '"num_key_value_heads": 6, and its model has 2'),
    "no file name": (declare(filename=None), "model.decoder.filename"),
    "no logits": (declare(outputs={"logits": "scores"}), 'no output "scores"'),
    "softcap": (set_attribute("GroupQueryAttention", "softcap", 30.0), '"softcap" to 30'),
    "interleaved": (set_attribute("GroupQueryAttention", "rotary_interleaved", 1), "rotary_interleaved"),
    "other scale": (set_attribute("GroupQueryAttention", "scale", 0.5), '"scale" to 0.5'),
    "other size": (set_attribute("MatMulNBits", "K", 64), "do not fit"),
    "other activation": (edit_model(lambda g: setattr(first(g, "Sigmoid"), "op_type", "Tanh")), "Tanh node"),
}


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_export_gets_a_clear_message_and_is_not_changed(int4, name, tmp_path):
    damage, message = DAMAGE[name]
    damage(int4)
    before = snapshot(int4)
    with pytest.raises(inlay.InputError, match=message):
        build(int4, tmp_path / "bundle", backend="gpu")
    assert snapshot(int4) == before
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_a_bundle_is_not_a_source(bundle, tmp_path):
    with pytest.raises(inlay.InputError, match="already a pipeline"):
        build(bundle, tmp_path / "again")


@pytest.mark.slow
def test_an_export_in_a_hub_cache_whose_files_are_links(int4, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(sorted(int4.iterdir())):
        path.symlink_to(path.rename(tmp_path / "blobs" / str(number)))
    build(int4, tmp_path / "bundle", backend="gpu")
    assert inlay.verify(tmp_path / "bundle", tokens=20).kl < 1e-4


@pytest.mark.slow
def test_a_scrambled_graph_is_read_or_refused_and_never_a_crash(int4):
    original, chance, refused = onnx.load(int4 / "model.onnx", load_external_data=False), random.Random(0), 0
    for _ in range(300):
        model = onnx.ModelProto()
        model.CopyFrom(original)
        nodes = [node for node in model.graph.node if node.input]
        node, other = chance.choice(nodes), chance.choice(nodes)
        match chance.randrange(4):
            case 0:
                node.input[chance.randrange(len(node.input))] = chance.choice([*other.input, *other.output])
            case 1:
                node.op_type = other.op_type
            case 2:
                del node.input[chance.randrange(len(node.input)) :]
            case 3 if node.attribute:
                attribute = chance.choice(node.attribute)
                attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, chance.choice([0, -1, 3, 2.5, "x"])))
        (int4 / "model.onnx").write_bytes(model.SerializeToString())
        try:
            weights = open_llm(int4).weights()
            weights.embedding(), weights.layer(0), weights.head()
        except inlay.InputError:
            refused += 1
    assert 100 < refused < 300
