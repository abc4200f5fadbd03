"""What a language model's config may say, and how its layers are cut into parts."""

import pytest

from inlay import InputError
from inlay.models.config_json import parse_config
from inlay.models.decoder import split_into_parts
from tests.support import tiny


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"is_causal": False}, "is_causal"),
        ({"num_local_experts": 8}, "num_local_experts"),
        ({"embedding_multiplier": 12}, "embedding_multiplier"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_scaling": {"type": "mrope"}}, "mrope"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "long_mscale": 1.2}}, "long_mscale"),
        ({"rope_scaling": {"type": "longrope", "short_factor": [1], "long_factor": [1]}}, "short_factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 7}, "head_dim"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(settings, named):
    with pytest.raises(InputError, match=named):
        parse_config(tiny.config(**settings), "model")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"layer_types": ["attention", "mamba"]}, "layer_types"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ({"layer_types": None}, "layer_types"),
        ({"layer_types": ["attention"]}, "layer_types"),
        ({"num_local_experts": 4}, "num_local_experts"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"mlp_bias": True}, "mlp_bias"),
    ],
)
def test_of_granite_4_only_the_dense_models_pass(settings, named):
    with pytest.raises(InputError, match=named):
        parse_config(tiny.config("granitemoehybrid", **settings), "model")


@pytest.mark.parametrize("key", ["layer_types", "num_local_experts"])
def test_granite_4_has_mamba_layers_and_experts_unless_its_config_says_otherwise(key):
    settings = tiny.config("granitemoehybrid")
    del settings[key]
    with pytest.raises(InputError, match=key):
        parse_config(settings, "model")


@pytest.mark.parametrize("model_type", ["mamba", None, ["llama"]])
def test_an_unknown_family_lists_the_known_ones(model_type):
    with pytest.raises(InputError, match=r"(?s)model_type.*llama, mistral, qwen2, qwen3, phi3"):
        parse_config({**tiny.config(), "model_type": model_type}, "model")


def test_settings_that_are_off_or_harmless_pass_and_strangers_are_reported():
    settings = {"rope_interleaved": False, "sliding_window": None, "attention_dropout": 0.1, "trained_by": "a script"}
    assert parse_config(tiny.config(**settings), "model").unread_settings == ("trained_by",)


def test_a_window_has_its_own_mask_only_where_it_hides_something():
    config = parse_config(tiny.config("qwen2", use_sliding_window=True, sliding_window=32, max_window_layers=1), "m")
    assert [mask.window for mask in config.within(32).masks] == [None]
    assert [mask.window for mask in config.within(33).masks] == [None, 32]


@pytest.mark.parametrize("most", [1, 30_000, 70_000, 130_000, 300_000, 10**9])
def test_parts_cover_every_layer_once_and_keep_to_the_limit(most):
    config = parse_config(tiny.config(num_hidden_layers=7), "model")
    parts = split_into_parts(config, most)
    assert [layer for part in parts for layer in part.layers] == list(range(7))
    assert [part.has_head for part in parts] == [False] * (len(parts) - 1) + [True]
    for part in parts:
        weights = len(part.layers) * config.specs[0].weight_count + part.has_head * 264 * 96
        assert weights <= most or len(part.layers) + part.has_head == 1
