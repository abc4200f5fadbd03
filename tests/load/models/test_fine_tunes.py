"""Adapters that `peft` wrote, and checkpoints that are packed as GPTQ and AWQ pack them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import inlay
from inlay import InputError
from inlay.load.models.llm import open_llm
from tests.support import networks, tiny
from tests.support.adapters import logits_of, trained
from tests.support.commands import cli
from tests.support.families import NEWER
from tests.support.folders import edit_json, snapshot
from tests.support.language_models import CONTEXT, build
from tests.support.logits import TOKENS, bundle_logits, float_logits, worst_sqnr

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TIED = tiny.config(tie_word_embeddings=True, attention_bias=True)
ADAPTERS = {
    "plain": (None, {"target_modules": "all-linear", "lora_alpha": 20}),
    "rsLoRA": (None, {"use_rslora": True}),
    "DoRA": (None, {"use_dora": True, "target_modules": ["v_proj", "down_proj", "embed_tokens", "lm_head"]}),
    "by layer": (None, {"rank_pattern": {"layers.1.self_attn.q_proj": 3}, "alpha_pattern": {r"0\..*v_proj": 30}}),
    "saved modules": (None, {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "biases": (TIED, {"bias": "all", "lora_bias": True}),
    "only the head of a tied pair": (TIED, {"modules_to_save": ["lm_head"]}),
    "a tied pair": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "fused": (tiny.config("phi3"), {"target_modules": ["qkv_proj", "gate_up_proj"], "use_dora": True}),
    "gemma": (NEWER["gemma3"], {"modules_to_save": ["post_attention_layernorm"]}),
    "transposed": (NEWER["gpt2"], {"target_modules": ["c_attn", "c_proj", "wpe"], "use_dora": True}),
}


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_float_model_is_pefts(name, tmp_path):
    settings, options = ADAPTERS[name]
    base = tiny.write_model(tmp_path / "base", settings)
    expected = logits_of(trained(base, tmp_path / "adapter", **options))
    np.testing.assert_allclose(float_logits(tmp_path / "adapter"), expected, atol=5e-4)
    assert worst_sqnr(float_logits(base), expected) < 15


def test_an_adapter_that_adds_tokens_brings_its_tokenizer(model, tmp_path):
    expected = logits_of(trained(model, tmp_path, vocab_size=270, modules_to_save=["embed_tokens", "lm_head"]))
    edit_json(tiny.write_tokenizer(tmp_path) / "tokenizer_config.json", lambda each: each.update(chat_template="x"))
    np.testing.assert_allclose(float_logits(tmp_path), expected, atol=5e-4)
    assert open_llm(tmp_path).tokenizer.template.source == "x"


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(trained(model, folder, target_modules="all-linear").merge_and_unload())


@pytest.mark.slow
def test_a_bundle_is_the_merged_model_and_not_the_base(model, built, tuned, tmp_path):
    adapter, expected = tuned
    bundle = build(model, tmp_path / "bundle", adapter=adapter).output
    assert worst_sqnr(bundle_logits(bundle, TOKENS), expected) > 20
    assert worst_sqnr(bundle_logits(built.output, TOKENS), expected) < 5
    assert inlay.verify(bundle, tokens=CONTEXT).kl < 0.02
    assert inlay.verify(bundle, tokens=CONTEXT, reference=model).kl > 0.5


@pytest.mark.slow
def test_every_way_to_name_an_adapter_gives_the_same_weights(model, tuned, tmp_path):
    adapter, _ = tuned
    together = shutil.copytree(adapter, shutil.copytree(model, tmp_path / "together"), dirs_exist_ok=True)
    done = cli(
        "build", model, "--adapter", adapter, "--target", "SC8380XP", "--backend", "gpu", "-o", tmp_path / "flag"
    )
    assert done.returncode == 0, done.stderr
    inlay.build(recipe=tmp_path / "flag/recipe.toml", output=tmp_path / "recipe")
    inlay.build(adapter, target="SC8380XP", backend="gpu", output=tmp_path / "alone")
    beside = inlay.build(together, target="SC8380XP", backend="gpu", output=tmp_path / "beside")
    assert "adapter in the model's folder is merged" in beside.warnings[0]
    assert (
        len({snapshot(tmp_path / name)["portable/weights.data"] for name in ("flag", "recipe", "alone", "beside")}) == 1
    )
    assert inlay.verify(tmp_path / "beside", tokens=CONTEXT).kl < 1e-3
    edit_json(together / "adapter_config.json", lambda config: config.update(lora_alpha=1))
    with pytest.raises(InputError, match="has changed"):
        inlay.verify(tmp_path / "beside")
    with pytest.raises(InputError, match="has an adapter of its own"):
        build(together, tmp_path / "two", adapter=adapter)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base model cannot be opened"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(settings, message, tuned, tmp_path):
    edit_json(shutil.copytree(tuned[0], tmp_path / "a") / "adapter_config.json", lambda config: config.update(settings))
    with pytest.raises(InputError, match=message):
        build(tmp_path / "a", tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_an_adapter_of_another_model_or_in_a_pickle_is_refused(model, tuned, tmp_path):
    for change, message in (({"hidden_size": 48}, "has shape"), ({"num_hidden_layers": 1}, "belongs to nothing")):
        with pytest.raises(InputError, match=message):
            build(tiny.write_model(tmp_path / "other", tiny.config(**change)), tmp_path / "bundle", adapter=tuned[0])
    with pytest.raises(InputError, match="does not take --adapter"):
        networks.build(networks.saved(networks.perceptron, tmp_path), adapter=tuned[0])
    pickled = shutil.copytree(tuned[0], tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled"):
        build(model, tmp_path / "bundle", adapter=pickled)


def words(codes, bits):
    """Pack each row by Python's own integers."""
    rows = (sum(int(code) << bits * place for place, code in enumerate(row)) for row in codes)
    return np.array([np.frombuffer(row.to_bytes(codes.shape[1] * bits // 8, "little"), "<i4") for row in rows])


def write_packed(folder, method, bits, *, shuffles=False, **settings):
    """Returns the folder of the float model that it stands for."""
    plain = tiny.write_model(folder / "plain")
    shutil.copytree(plain, folder / "packed")
    floats, packed, random = load_file(plain / "model.safetensors"), {}, np.random.default_rng(0)
    for name in [name for name in floats if name.endswith("proj.weight")]:
        outputs, inputs = floats[name].shape
        groups = np.arange(inputs, dtype=np.int32) // 32
        groups = random.permutation(groups) if shuffles else groups
        codes, zeros = (random.integers(0, 2**bits, (rows, outputs)) for rows in (inputs, inputs // 32))
        scales = (random.uniform(0.1, 0.3, zeros.shape) / 2**bits).astype(np.float16)
        floats[name] = ((codes - zeros[groups]) * scales[groups].astype(np.float32)).T.astype(np.float32, order="C")
        if method == "awq":
            order = (np.arange(0, outputs, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
            parts = {"qweight": words(codes[:, order], bits), "qzeros": words(zeros[:, order], bits)}
        else:
            zeros = zeros if settings.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
            parts = {"qweight": words(codes.T, bits).T.copy(), "qzeros": words(zeros, bits), "g_idx": groups}
            parts["bias"] = np.zeros(outputs, np.float16)
        packed |= {name.replace("weight", part): each for part, each in (parts | {"scales": scales}).items()}
    save_file(floats, plain / "model.safetensors")
    others = {name: each for name, each in floats.items() if not name.endswith("proj.weight")}
    save_file(others | packed, folder / "packed/model.safetensors")
    described = {"quant_method": method, "bits": bits, "group_size": 32, **settings}
    (folder / "packed/config.json").write_text(json.dumps(tiny.config(quantization_config=described)))
    return plain


@pytest.mark.slow_after(2)
@pytest.mark.parametrize(
    ("method", "bits", "options"),
    [
        *(("gptq", bits, {}) for bits in (2, 3, 4, 8)),
        ("gptq", 4, {"shuffles": True, "checkpoint_format": "gptq_v2"}),
        ("awq", 4, {"version": "GEMM"}),
    ],
    ids=str,
)
def test_a_packed_checkpoint_is_the_model_that_it_stands_for(method, bits, options, tmp_path):
    plain = write_packed(tmp_path, method, bits, **options)
    np.testing.assert_array_equal(float_logits(tmp_path / "packed"), float_logits(plain))


@pytest.mark.slow
def test_a_packed_checkpoint_builds_with_a_warning_or_is_refused(tmp_path):
    write_packed(tmp_path, "awq", 4)
    (warning,) = build(tmp_path / "packed", tmp_path / "bundle").warnings
    assert "AWQ weights are rounded again" in warning
    assert inlay.verify(tmp_path / "bundle", tokens=CONTEXT).verdict == "good"
    for change, message in (
        ({"version": "gemv"}, "gemm"),
        ({"quant_method": "gptq"}, "do not fit"),
        ({"quant_method": "fp8"}, "quant_method"),
    ):
        edit_json(tmp_path / "packed/config.json", lambda config: config["quantization_config"].update(change))  # noqa: B023
        with pytest.raises(InputError, match=message):
            build(tmp_path / "packed", tmp_path / "refused")
