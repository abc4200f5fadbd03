"""A refused language model is told which of its parts Inlay lacks. The configs are those of `transformers`."""

import json

import pytest

from inlay import InputError
from inlay.models.config_json import parse_config
from inlay.models.families import FAMILIES
from inlay.models.missing_parts import missing_parts
from tests.support import tiny
from tests.support.commands import cli
from tests.support.families import COMPILED, FLOAT_ONLY

EXPERTS = "a mixture of experts"
MAMBA = "Mamba (state-space) layers"
PARALLEL = "attention and MLP in parallel"


def saved_config(model_type, **settings):
    transformers = pytest.importorskip("transformers")
    return json.loads(transformers.AutoConfig.for_model(model_type, **settings).to_json_string())


def refusal(config):
    with pytest.raises(InputError) as caught:
        parse_config(config, "model")
    return caught.value


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("mixtral", {}, {EXPERTS: "num_local_experts"}),
        ("qwen3_moe", {}, {EXPERTS: "num_local_experts"}),
        ("granitemoe", {}, {EXPERTS: "num_local_experts"}),
        ("gpt_oss", {}, {EXPERTS: "num_local_experts"}),
        ("dbrx", {}, {EXPERTS: "ffn_config.moe_num_experts"}),
        ("deepseek_v3", {}, {EXPERTS: "n_routed_experts", "multi-head latent attention": "kv_lora_rank"}),
        ("llama4", {}, {EXPERTS: "text_config.num_local_experts", "chunked attention": "text_config.layer_types"}),
        ("granitemoehybrid", {}, {MAMBA: "layer_types", EXPERTS: "num_local_experts"}),
        ("mamba", {}, {MAMBA: "state_size"}),
        ("falcon_h1", {}, {MAMBA: "mamba_d_state"}),
        ("jamba", {"num_experts": 1}, {MAMBA: "mamba_d_state"}),
        ("nemotron_h", {}, {MAMBA: "layers_block_type", EXPERTS: "layers_block_type"}),
        ("recurrent_gemma", {}, {"recurrent layers": "block_types"}),
        ("minimax", {}, {"linear attention other than Gated DeltaNet": "layer_types", EXPERTS: "num_local_experts"}),
        ("qwen3_5_moe", {}, {EXPERTS: "text_config.num_experts"}),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 8}, {EXPERTS: "num_experts"}),
        ("falcon", {}, {PARALLEL: "parallel_attn"}),
        ("falcon", {"alibi": True, "parallel_attn": False}, {"ALiBi": "alibi"}),
        ("mpt", {}, {"ALiBi": "attn_config.alibi"}),
        ("mllama", {}, {"cross-attention": "text_config.cross_attention_layers"}),
        ("t5", {}, {"an encoder-decoder structure": "is_encoder_decoder"}),
    ],
)
def test_each_missing_part_is_named_with_its_setting(model_type, settings, expected):
    config = saved_config(model_type, **settings)
    assert {part.name: part.setting for part in missing_parts(config)} == expected
    cause = refusal(config).cause
    for name, setting in expected.items():
        assert f'{name} ("{setting}" ' in cause


# By default Doge's experts are switched off.
@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["olmo2", "gemma", "starcoder2", "bloom", "doge"])
def test_a_config_that_shows_no_missing_part_is_not_said_to(model_type):
    error = refusal(saved_config(model_type))
    assert "shows no part that Inlay is known to lack" in error.cause
    assert "llama, mistral" in error.next_step
    assert "describe this one" in error.next_step


def test_the_parts_follow_from_the_settings_and_not_from_the_name():
    error = refusal({"model_type": "brand_new", "lru_width": 3, "text_config": {"num_experts": 4}})
    assert error.cause.endswith(
        'lacks: recurrent layers ("lru_width" is 3); a mixture of experts ("text_config.num_experts" is 4).'
    )


def test_an_encoders_settings_and_malformed_ones_show_nothing():
    malformed = {"layer_types": [{}, None], "num_experts": "many", "alibi": {}, "text_config": [1]}
    assert missing_parts({**malformed, "vision_config": {"num_experts": 8}}) == []


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_no_supported_family_is_accused(model_type):
    dense = {}
    if model_type == "granitemoehybrid":
        dense = {"num_local_experts": 0, "layer_types": ["attention"] * 32}
    config = saved_config(model_type, **dense)
    assert missing_parts(config) == []
    assert parse_config(config, "model").family is FAMILIES[model_type]


def test_no_variant_of_a_supported_family_is_accused():
    assert [name for name, config in (COMPILED | FLOAT_ONLY).items() if missing_parts(config)] == []


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        ({"layer_types": ["mamba", "attention"]}, f'{MAMBA} ("layer_types" has "mamba")'),
        ({"layer_types": ["attention", "linear_attention"]}, f'{MAMBA} ("layer_types" has "linear_attention")'),
        ({"layer_types": None}, f'{MAMBA} ("layer_types" has "mamba" by default)'),
        ({"num_local_experts": 64}, f'{EXPERTS} ("num_local_experts" is 64)'),
    ],
)
def test_granite_4_is_told_only_what_this_model_has(settings, listed):
    assert refusal(tiny.config("granitemoehybrid", **settings)).cause.endswith(f"lacks: {listed}.")


@pytest.mark.slow
def test_a_build_names_the_parts_before_it_needs_any_weights(tmp_path):
    config = saved_config("mixtral", architectures=["MixtralForCausalLM"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    done = cli("build", tmp_path, "--target", "snapdragon-x-elite", "-o", tmp_path / "bundle")
    assert done.returncode == 2
    assert f'{EXPERTS} ("num_local_experts" is 8)' in " ".join(done.stderr.split())
