"""Every key of an adapter's config gives the model that `peft` loads, or is refused; and so does every base model."""

import dataclasses
import json
import shutil

import huggingface_hub
import numpy as np
import pytest

import inlay
from inlay import InputError
from inlay.load.models.adapter_base import check_base
from inlay.load.models.llm import open_llm
from tests.support import tiny
from tests.support.adapters import logits_of, trained
from tests.support.folders import edit_json
from tests.support.language_models import CONTEXT, build
from tests.support.logits import float_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

# For each field of LoraConfig, options with which `peft` makes an adapter that has another value there.
TRAINED_WITH = {
    "r": {"r": 4},
    "target_modules": {"target_modules": r".*\.1\..*(up|k)_proj"},
    "exclude_modules": {"exclude_modules": ["layers.0.self_attn.q_proj"]},
    "lora_alpha": {"lora_alpha": 20},
    "lora_dropout": {"lora_dropout": 0.5},
    "fan_in_fan_out": {"fan_in_fan_out": True},
    "bias": {"bias": "all"},
    "use_rslora": {"use_rslora": True},
    "modules_to_save": {"modules_to_save": ["norm"]},
    "init_lora_weights": {"init_lora_weights": "gaussian"},
    "layers_to_transform": {"layers_to_transform": 0},
    "layers_pattern": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "rank_pattern": {"rank_pattern": {"^model.layers.1.self_attn.q_proj": 3}},
    "alpha_pattern": {"alpha_pattern": {"v_proj": 30}},
    "trainable_token_indices": {"trainable_token_indices": [0, 1]},
    "use_dora": {"use_dora": True},
    "alora_invocation_tokens": {"alora_invocation_tokens": [1]},
    "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "lora_bias": {"lora_bias": True},
    "target_parameters": {"target_parameters": ["mlp.up_proj.weight"]},
    "ensure_weight_tying": {"ensure_weight_tying": True},
}
# The others need data, hardware or other adapters to train with, so each is written into a plain adapter's config.
WRITTEN_IN = {
    **{key: {} for key in ("eva_config", "corda_config", "astra_config", "lora_ga_config", "runtime_config")},
    **{key: {} for key in ("velora_config", "monteclora_config", "use_bdlora", "arrow_config", "kasa_config")},
    "loftq_config": {"loftq_bits": 4},
    "megatron_config": {},
    "megatron_core": "another.core",
    "use_qalora": True,
    "qalora_group_size": 4,
    "task_type": "SEQ_CLS",
    "peft_type": "LOHA",
    "auto_mapping": {"base_model_class": "LlamaForCausalLM"},
    "peft_version": "0.5.0",
    "base_model_name_or_path": None,
    "revision": "main",
    "inference_mode": False,
}
INITIALIZATIONS = (False, "eva", "orthogonal", "mica", "nora", "olora", "pissa", "pissa_niter_4")


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    trained(model, folder)
    return folder


def edited(adapter, folder, **settings):
    edit_json(shutil.copytree(adapter, folder) / "adapter_config.json", lambda config: config.update(settings))
    return folder


def is_matched(base, adapter, key, monkeypatch):
    """False if Inlay refuses the adapter for that key. It must otherwise compute what `peft` loads."""
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    try:
        source = open_llm(base, adapter=str(adapter))
        source.weights()
    except InputError as error:
        assert f'"{key}"' in error.cause  # noqa: PT017
        return False
    loaded = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.logits.open_llm", lambda _: source)
        np.testing.assert_allclose(float_logits(base), logits_of(loaded), atol=5e-4, err_msg=key)
    return True


@pytest.mark.slow
def test_every_field_of_a_lora_gives_pefts_model_or_is_refused(model, adapter, tmp_path, monkeypatch):
    fields = {field.name for field in dataclasses.fields(pytest.importorskip("peft").LoraConfig)}
    assert fields == TRAINED_WITH.keys() | WRITTEN_IN.keys()
    refused = set()
    for key in sorted(fields):
        if key in TRAINED_WITH:
            trained(model, tmp_path / key, **TRAINED_WITH[key])
        else:
            edited(adapter, tmp_path / key, **{key: WRITTEN_IN[key]})
        if not is_matched(model, tmp_path / key, key, monkeypatch):
            refused.add(key)
    print(f"LoraConfig: {len(fields) - len(refused)} fields matched, {len(refused)} refused")
    assert refused == {
        *("trainable_token_indices", "alora_invocation_tokens", "layer_replication", "target_parameters"),
        *("velora_config", "monteclora_config", "use_bdlora", "arrow_config", "kasa_config", "use_qalora"),
        *("task_type", "peft_type"),
        "lora_bias",  # This base has no biases to merge it into.
    }


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("initialization", INITIALIZATIONS)
def test_only_an_initialization_that_changes_the_base_is_refused(initialization, model, tmp_path, monkeypatch):
    trained(model, tmp_path, init_lora_weights=initialization)
    changes_the_base = str(initialization).startswith(("olora", "pissa"))
    assert is_matched(model, tmp_path, "init_lora_weights", monkeypatch) != changes_the_base


@pytest.mark.slow
def test_every_other_type_of_adapter_is_refused(model, adapter, tmp_path, monkeypatch):
    types = [kind.value for kind in pytest.importorskip("peft").PeftType]
    matched = [
        kind
        for kind in types
        if is_matched(model, edited(adapter, tmp_path / kind, peft_type=kind), "peft_type", monkeypatch)
    ]
    print(f"types of adapter: {len(matched)} matched, {len(types) - len(matched)} refused")
    assert matched == ["LORA"]


def test_a_key_that_is_left_out_has_pefts_default(model, adapter, tmp_path, monkeypatch):
    bare = shutil.copytree(adapter, tmp_path / "bare")
    (bare / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "task_type": "CAUSAL_LM"}))
    assert is_matched(model, bare, "none", monkeypatch)


@pytest.mark.parametrize(
    "setting",
    [
        {"r": 4},
        {"use_dora": True},
        {"target_modules": ["q_proj"]},
        {"exclude_modules": ".*v_proj"},
        {"layers_to_transform": 0},
        {"a_later_method": {}},
    ],
    ids=str,
)
def test_a_key_that_is_unknown_or_contradicts_the_tensors_is_refused(setting, model, adapter, tmp_path, monkeypatch):
    assert not is_matched(model, edited(adapter, tmp_path / "edited", **setting), next(iter(setting)), monkeypatch)


def tuned_a_little(tensors):
    tensors["model.layers.1.self_attn.v_proj.weight"] += 1e-3


def warnings_on(base, adapter):
    source = open_llm(base, adapter=str(adapter))
    return check_base(source.adapter, source.source, source.config.family.names)


def test_another_base_of_the_same_shapes_is_refused(adapter, tmp_path):
    other = tiny.write_model(tmp_path / "other", change=tuned_a_little)
    with pytest.raises(InputError, match=r"was trained on .* is another model: .*layers\.1\.self_attn\.v_proj"):
        build(other, tmp_path / "bundle", adapter=adapter)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.parametrize("saved_as", [{}, {"dtype": "bf16", "shards": 3}, {"dtype": "fp16"}], ids=str)
def test_a_copy_of_the_base_is_the_base(saved_as, adapter, tmp_path):
    assert warnings_on(tiny.write_model(tmp_path, **saved_as), adapter) == []


def test_a_base_on_the_hub_is_compared_without_its_download(model, adapter, tmp_path, monkeypatch):
    snapshot = shutil.copytree(model, tmp_path / "c0ffee", ignore=shutil.ignore_patterns("*.safetensors"))

    def on_the_hub(_files, path, *_given, **_options):
        assert path == "owner/base@c0ffee/model.safetensors"
        return (model / "model.safetensors").open("rb")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_given, **_options: str(snapshot))
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", on_the_hub)
    named = edited(adapter, tmp_path / "adapter", base_model_name_or_path="owner/base")
    assert warnings_on(model, named) == []
    with pytest.raises(InputError, match="trained on owner/base"):
        warnings_on(tiny.write_model(tmp_path / "other", change=tuned_a_little), named)


def test_a_base_that_is_gone_cannot_be_compared(model, adapter, tmp_path):
    (warning,) = warnings_on(model, edited(adapter, tmp_path / "adapter", base_model_name_or_path="/content/gone"))
    assert "could not be compared" in warning


@pytest.mark.slow
def test_verify_says_whether_the_adapter_or_the_base_has_changed(model, adapter, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    own = shutil.copytree(adapter, tmp_path / "adapter")
    bundle = build(base, tmp_path / "bundle", adapter=own, backend="gpu").output
    tiny.write_model(base, change=tuned_a_little)
    with pytest.raises(InputError, match=r"^the source, \S+base, has changed"):
        inlay.verify(bundle, tokens=CONTEXT)
    tiny.write_model(base)
    edit_json(own / "adapter_config.json", lambda config: config.update(lora_alpha=1))
    with pytest.raises(InputError, match=r"^the adapter, \S+adapter, has changed"):
        inlay.verify(bundle, tokens=CONTEXT)
