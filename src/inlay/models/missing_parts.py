"""Name the parts of a language model that Inlay lacks, from the settings in its config.json.

Models of many families spell a part's settings alike, so nothing here looks at a model's name. A part that only the
model's code shows, such as BLOOM's ALiBi, is not found.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_EXPERTS = "a mixture of experts"
_MAMBA = "Mamba (state-space) layers"
_LINEAR_ATTENTION = "linear attention other than Gated DeltaNet"
_RECURRENCE = "recurrent layers"
_SPARSE_ATTENTION = "sparse attention"
_ALIBI = "ALiBi"

# A config describes its decoder, or a piece of it, in these. A vision or audio encoder's settings do not count.
_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config", "attn_config", "ffn_config")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
_PART_OF_LAYER_TYPE = {
    "mamba": _MAMBA,
    "linear_attention": _LINEAR_ATTENTION,
    "recurrent": _RECURRENCE,
    "moe": _EXPERTS,
    "chunked_attention": "chunked attention",
    "indexed_attention": _SPARSE_ATTENTION,
    "compressed_sparse_attention": _SPARSE_ATTENTION,
}
# These layers have a state beside their attention. Only the other settings say what kind of state it is.
_HYBRID_LAYER_TYPES = ("hybrid", "hybrid_sliding")
_MAMBA_SETTINGS = ("mamba_d_state", "ssm_state_size", "state_size")


@dataclass(frozen=True)
class MissingPart:
    name: str
    # This is the key that shows the part, after those of the sections that hold it.
    setting: str
    # This is what that setting says, as the rest of a sentence: 'is 8' or 'has "mamba"'.
    seen: str


@dataclass(frozen=True)
class _Sign:
    """A model has the part if one of these settings is true, or a whole number of at least `least`."""

    part: str
    settings: tuple[str, ...]
    least: int = 1
    # If one of these is false, the settings are not used.
    switches: tuple[str, ...] = ()
    # A config may size a kind of layer and then list no layer of that kind, so its list has the last word.
    is_a_layer_type: bool = False


_SIGNS = (
    _Sign(_EXPERTS, ("num_local_experts", "n_routed_experts", "moe_num_experts")),
    # The families that spell it so take one expert to mean a plain MLP.
    _Sign(_EXPERTS, ("num_experts",), least=2, switches=("enable_moe_block", "is_moe")),
    _Sign(_MAMBA, _MAMBA_SETTINGS, is_a_layer_type=True),
    _Sign(_LINEAR_ATTENTION, ("linear_num_heads",), is_a_layer_type=True),
    _Sign("convolutions beside attention", ("conv_kernel_size",)),
    _Sign(_RECURRENCE, ("lru_width",), is_a_layer_type=True),
    _Sign("multi-head latent attention", ("kv_lora_rank",)),
    _Sign(_SPARSE_ATTENTION, ("index_topk",)),
    _Sign(_ALIBI, ("alibi", "use_alibi")),
    _Sign("an encoder-decoder structure", ("is_encoder_decoder",)),
    _Sign("cross-attention", ("add_cross_attention", "cross_attention_layers")),
    _Sign("several residual streams", ("altup_num_inputs", "hc_mult"), least=2),
    _Sign("attention and MLP in parallel", ("parallel_attn", "use_parallel_residual")),
)


def missing_parts(config: Mapping[str, Any]) -> list[MissingPart]:
    """Each part once, with the first setting that shows it."""
    found: dict[str, MissingPart] = {}
    sections = [("", config)]
    while sections:
        prefix, section = sections.pop(0)
        for part in (*_shown_by_layer_types(section), *_shown_by_settings(section)):
            found.setdefault(part.name, MissingPart(part.name, prefix + part.setting, part.seen))
        for key in _SECTIONS:
            if isinstance(section.get(key), Mapping):
                sections.append((f"{prefix}{key}.", section[key]))
    return list(found.values())


def _layer_types(section: Mapping[str, Any]) -> tuple[str, list[str]]:
    """The key of the section's list of layers, and each different type in it. Both are empty if it has no list."""
    for key in _LAYER_LISTS:
        if isinstance(section.get(key), list):
            return key, list(dict.fromkeys(str(layer_type) for layer_type in section[key]))
    return "", []


def _shown_by_layer_types(section: Mapping[str, Any]) -> list[MissingPart]:
    key, layer_types = _layer_types(section)
    has_mamba_settings = any(section.get(setting) for setting in _MAMBA_SETTINGS)
    parts = []
    for layer_type in layer_types:
        name = _PART_OF_LAYER_TYPE.get(layer_type)
        # Newer releases of `transformers` write "linear_attention" for a Mamba layer too.
        if name == _LINEAR_ATTENTION and has_mamba_settings:
            name = _MAMBA
        if name == _LINEAR_ATTENTION and section.get("linear_num_value_heads"):
            continue
        if name:
            parts.append(MissingPart(name, key, f'has "{layer_type}"'))
    return parts


def _shown_by_settings(section: Mapping[str, Any]) -> list[MissingPart]:
    _, layer_types = _layer_types(section)
    list_decides = bool(layer_types) and not any(layer_type in _HYBRID_LAYER_TYPES for layer_type in layer_types)
    parts = []
    for sign in _SIGNS:
        if sign.is_a_layer_type and list_decides:
            continue
        if any(section.get(switch) is False for switch in sign.switches):
            continue
        for setting in sign.settings:
            if _is_on(section.get(setting), sign.least):
                parts.append(MissingPart(sign.part, setting, f"is {json.dumps(section[setting])[:60]}"))
    if section.get("position_embedding_type") == "alibi":
        parts.append(MissingPart(_ALIBI, "position_embedding_type", 'is "alibi"'))
    return parts


def _is_on(value: object, least: int) -> bool:
    # Some configs give a number for each layer, or list the layers that have the part.
    if isinstance(value, list):
        return any(isinstance(item, int) and item >= least for item in value)
    return isinstance(value, int) and value >= least
