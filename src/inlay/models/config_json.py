"""Read a model's config.json. Every setting is used, known to be harmless, refused, or reported."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.models.blocks.block import Block
from inlay.models.config import DecoderConfig
from inlay.models.dialects import BY_LAYER, MOST_LAYERS, Dimension
from inlay.models.families import FAMILIES, Family
from inlay.models.layer_spec import LayerSpec
from inlay.models.missing_parts import MissingPart, missing_parts
from inlay.models.rope import SCALINGS, Rope, RopeSettings

# These are for training, generation and bookkeeping. None of them changes what a forward pass computes.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|_token_ids|_version)|model_type|architectures|auto_map|(torch_)?dtype"
    r"|initializer_range|use_cache|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|output_(attentions|hidden_states)|pruned_heads|chunk_size_feed_forward|id2label|label2id|return_dict"
    r"|cache_implementation|use_bfloat16"
)
# A setting that we do not know, with one of these words in its name, is taken to change the maths.
_MATHS = re.compile(
    r"rope|rotary|alibi|position|window|attn|attention|causal|head|layer|norm|eps|bias|mlp|ffn|act|expert|moe|quant"
    r"|spars|scal|mult|mup|cap|clip|clamp|logit|embed|residual|dim|size|factor|interleave|sink|qk"
)
_NEUTRAL = {"is_causal": True, "interpolate_factor": 1, "full_attn_mod": 1}
_EVERY_FAMILY_READS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    vocab_size: Dimension
    hidden_size: Dimension
    intermediate_size: Dimension | None
    num_hidden_layers: int = Field(ge=1, le=MOST_LAYERS)
    num_attention_heads: Dimension
    num_key_value_heads: Dimension | None = None
    head_dim: Dimension | None = None
    hidden_act: str | None = None
    max_position_embeddings: int = Field(2048, ge=2)
    original_max_position_embeddings: int | None = None
    rms_norm_eps: float = Field(1e-6, ge=0)
    tie_word_embeddings: bool = False

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Variations(BaseModel):
    """The settings that only some families have."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    sliding_window: PositiveInt | None = None
    use_sliding_window: bool = True
    # The layers before this one have no window.
    max_window_layers: int = 0
    # Every so many layers, one has no window.
    sliding_window_pattern: PositiveInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    # Against its name, this is true where a layer has RoPE.
    no_rope_layers: tuple[bool, ...] | None = None
    no_rope_layer_interval: PositiveInt | None = None
    # None is another way to say "nope".
    position_embedding_type: Literal["rope", "nope"] | None = "rope"
    num_local_experts: Literal[0] = 0
    # This is the RoPE's base in the layers that have a window.
    rope_local_base_freq: float | None = None
    query_pre_attn_scalar: PositiveFloat | None = None
    attention_multiplier: PositiveFloat | None = None
    scale_attn_weights: bool = True
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    def rotates(self, layers: int) -> tuple[bool, ...]:
        """Whether each layer has RoPE."""
        if self.position_embedding_type != "rope":
            return (False,) * layers
        if self.no_rope_layers:
            return self.no_rope_layers
        interval = self.no_rope_layer_interval or layers + 1
        return tuple((layer + 1) % interval != 0 for layer in range(layers))

    def slides(self, layers: int) -> tuple[bool, ...]:
        """Whether each layer is of the kind that has a window."""
        if self.layer_types is not None:
            return tuple(kind == "sliding_attention" for kind in self.layer_types)
        if self.no_rope_layer_interval:
            return tuple(not rotates for rotates in self.rotates(layers))
        pattern = self.sliding_window_pattern or layers + 1
        return tuple(layer >= self.max_window_layers and (layer + 1) % pattern != 0 for layer in range(layers))

    def attention_scale(self, head_size: int) -> float:
        if self.attention_multiplier:
            return float(self.attention_multiplier)
        if not self.scale_attn_weights:
            return 1.0
        return float((self.query_pre_attn_scalar or head_size) ** -0.5)


def parse_config(whole: Mapping[str, Any], where: str) -> DecoderConfig:
    family = _family(whole, where)
    raw = _decoder_section(whole, family, where)
    try:
        restated = {}
        if family.dialect:
            restated = dict(family.dialect({**family.defaults, **raw}))
        given = {**family.defaults, **raw, **restated}
        settings = _Settings.model_validate(given)
        layers = settings.num_hidden_layers
        layer_types = _layer_types(given, family, layers)
        variations = _variations(raw, family, layer_types, where)
        _check_lists(variations, layers, where)
        specs = []
        for index, own in enumerate(restated.get(BY_LAYER) or [{}] * layers):
            blocks = _blocks(given | own, family, layer_types, index)
            specs.append(_layer_spec(index, given | own, blocks, family, variations, where))
    except ValidationError as error:
        raise _unsupported(where, describe_invalid(error)) from None
    lenders = {spec.cache_of for spec in specs}

    embedding_scale = variations.embedding_multiplier
    if family.scales_embeddings:
        embedding_scale = settings.hidden_size**0.5
    return DecoderConfig(
        family=family,
        vocab_size=settings.vocab_size,
        hidden_size=settings.hidden_size,
        max_positions=settings.max_position_embeddings,
        norm_epsilon=settings.rms_norm_eps,
        tied_embeddings=settings.tie_word_embeddings,
        specs=tuple(replace(spec, lends_cache=spec.index in lenders) for spec in specs),
        logit_cap=variations.final_logit_softcapping,
        embedding_scale=embedding_scale,
        residual_scale=variations.residual_multiplier,
        logit_scale=1 / variations.logits_scaling,
        unread_settings=_unread_settings(raw, family, where),
    )


def _decoder_section(whole: Mapping[str, Any], family: Family, where: str) -> dict[str, Any]:
    """The decoder's settings under Llama's names, without those that the family ignores."""
    section: object = whole
    if family.text_section:
        section = whole.get(family.text_section)
    if not isinstance(section, Mapping):
        raise _unsupported(where, f'"{family.text_section}" is not an object')
    raw = {}
    for key, value in section.items():
        if key not in family.ignored:
            raw[family.aliases.get(key, key)] = value
    if whole.get("tie_word_embeddings") is True:
        raw["tie_word_embeddings"] = True
    return raw


def _check_lists(variations: _Variations, layers: int, where: str) -> None:
    listed = {"no_rope_layers": variations.rotates(layers)[:layers], "layer_types": variations.slides(layers)}
    for key, flags in listed.items():
        if len(flags) != layers:
            raise _unsupported(where, f'"{key}" names {len(flags)} of {layers} layers')


def _layer_spec(
    index: int, given: Mapping[str, Any], blocks: tuple[Block, ...], family: Family, variations: _Variations, where: str
) -> LayerSpec:
    """`given` has the layer's own settings in the place of the others'."""
    settings = _Settings.model_validate(given)
    if settings.hidden_act not in (None, *family.activation_names):
        raise _unsupported(where, f'"hidden_act" is "{settings.hidden_act}", not "{family.activation_names[0]}"')
    if settings.num_attention_heads % settings.kv_heads:
        raise _unsupported(where, f'"num_key_value_heads" ({settings.kv_heads}) does not divide "num_attention_heads"')
    spec = LayerSpec(
        index=index,
        blocks=blocks,
        hidden_size=settings.hidden_size,
        intermediate_size=settings.intermediate_size or 4 * settings.hidden_size,
        norm_epsilon=settings.rms_norm_eps,
        biased=_biased(given, family),
        heads=settings.num_attention_heads,
        kv_heads=settings.kv_heads,
        head_size=settings.head_size,
        attention_scale=variations.attention_scale(settings.head_size),
        score_cap=variations.attn_logit_softcapping,
        scales_stream=family.names.stream_gain is not None,
    )
    if not spec.mixer.attends:
        return spec

    if "k" not in spec.mixer.readers:
        spec = replace(spec, cache_of=given["cache_of"])
    slides = variations.slides(settings.num_hidden_layers)[index]
    if slides and variations.use_sliding_window:
        spec = replace(spec, window=variations.sliding_window)
    if not family.names.positions and variations.rotates(settings.num_hidden_layers)[index]:
        spec = replace(spec, rope=_rope(_rope_source(given, variations, slides), family, settings, where))
    return spec


def _biased(given: Mapping[str, Any], family: Family) -> frozenset[str]:
    biased = set(family.biased)
    for key, projections in family.bias_settings.items():
        if given.get(key):
            biased.update(projections)
    return frozenset(biased)


def _layer_types(given: Mapping[str, Any], family: Family, layers: int) -> object:
    """The family's "layer_types", if it has any. They have not been checked."""
    layer_types = family.defaults.get("layer_types")
    if "layer_types" in family.settings:
        layer_types = given.get("layer_types")
    if layer_types is None and family.default_layer_type:
        return [family.default_layer_type] * layers
    return layer_types


def _blocks(given: Mapping[str, Any], family: Family, layer_types: object, index: int) -> tuple[Block, ...]:
    blocks = family.blocks
    if isinstance(layer_types, list):
        blocks = family.other_layer_types.get(layer_types[index], blocks)
    configured = [block.configured(given) for block in blocks]
    return tuple(block for block in configured if block)


def _unsupported(where: str, fault: str) -> InputError:
    return InputError(f"in the config.json of {where}, {fault}.", "correct the setting, or choose another model")


def _family(raw: Mapping[str, Any], where: str) -> Family:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise _unknown_family(raw, where)
    family = FAMILIES[model_type]
    architectures = raw.get("architectures") or [family.architecture]
    if str(architectures).lower() != str([family.architecture]).lower():
        raise _unsupported(where, f'"architectures" is {json.dumps(architectures)}, not {family.architecture}')
    return family


def _unknown_family(raw: Mapping[str, Any], where: str) -> InputError:
    unknown = f'{where} has "model_type": {json.dumps(raw.get("model_type"))}, a family that Inlay does not know.'
    choose = f"choose a model of one of these families: {', '.join(FAMILIES)}"
    parts = missing_parts(raw)
    if parts:
        return InputError(f"{unknown} Its config.json shows parts that Inlay lacks: {_listed(parts)}.", choose)
    return InputError(
        f"{unknown} Its config.json shows no part that Inlay is known to lack, but a family's code can differ in ways "
        "that no setting shows, so each must be described.",
        f'{choose}; or describe this one, as "A model family" in docs/internals/architecture.md explains',
    )


def _listed(parts: Sequence[MissingPart]) -> str:
    return "; ".join(f'{part.name} ("{part.setting}" {part.seen})' for part in parts)


def _refuse_missing_parts(given: Mapping[str, Any], raw: Mapping[str, Any], family: Family, where: str) -> None:
    """Refuse the members of a known family that use more of its class than Inlay implements."""
    parts = []
    for part in missing_parts(given):
        if raw.get(part.setting) is None:
            parts.append(replace(part, seen=f"{part.seen} by default"))
        else:
            parts.append(part)
    if parts:
        raise InputError(
            f"the config.json of {where} shows parts that Inlay lacks: {_listed(parts)}.",
            f"choose a {family.model_type} model that has none of them, or a model of another family",
        )


def _variations(raw: Mapping[str, Any], family: Family, layer_types: object, where: str) -> _Variations:
    given = dict(family.defaults)
    for key in family.settings:
        if key in raw:
            given[key] = raw[key]
    given["layer_types"] = layer_types
    # A type for which the family has blocks is no missing part, and has no window.
    _rename_layer_types(given, dict.fromkeys(family.other_layer_types, "full_attention"))
    _refuse_missing_parts(given, raw, family, where)
    _rename_layer_types(given, family.layer_type_aliases)
    return _Variations.model_validate(given)


def _rename_layer_types(given: dict[str, object], new_names: Mapping[str, str]) -> None:
    layer_types = given["layer_types"]
    if isinstance(layer_types, list):
        given["layer_types"] = [new_names.get(str(kind), kind) for kind in layer_types]


def _rope_source(given: Mapping[str, Any], variations: _Variations, slides: bool) -> Mapping[str, Any]:
    """The settings as a layer reads them for its RoPE, which may depend on whether it is of the kind with a window."""
    if variations.rope_local_base_freq is None:
        return given
    by_kind = given.get("rope_parameters")
    if not isinstance(by_kind, dict):
        by_kind = {}
    if slides:
        return {"rope_theta": variations.rope_local_base_freq, "rope_parameters": by_kind.get("sliding_attention")}
    return {**given, "rope_parameters": by_kind.get("full_attention")}


def _rope(given: Mapping[str, Any], family: Family, settings: _Settings, where: str) -> Rope:
    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    nested = given.get(key) or {}
    if not isinstance(nested, dict):
        raise _unsupported(where, f'"{key}" is not an object')
    merged = {
        "rope_theta": given.get("rope_theta"),
        "partial_rotary_factor": given.get("partial_rotary_factor"),
        "original_max_position_embeddings": settings.max_position_embeddings,
        **_without_nulls(nested),
    }
    if settings.original_max_position_embeddings:
        merged["original_max_position_embeddings"] = settings.original_max_position_embeddings
    older_type = merged.pop("type", "default")
    rope_type = str(merged.get("rope_type", older_type))
    merged["rope_type"] = family.rope_aliases.get(rope_type, rope_type)
    if merged["rope_type"] not in SCALINGS:
        raise _unsupported(where, f'"{key}" has the type "{rope_type}"; Inlay implements {", ".join(SCALINGS)}')
    parsed = RopeSettings.model_validate(_without_nulls(merged))
    rope = Rope(parsed, settings.head_size, settings.max_position_embeddings)
    if rope.rotated_size != rope.head_size and not family.partial_rotary:
        raise _unsupported(where, f'"partial_rotary_factor" is not 1, which no {family.model_type} model has')
    if rope.rotated_size % 2 or not rope.rotated_size:
        raise _unsupported(where, f'"head_dim" leaves {rope.rotated_size} channels to rotate, and they go in pairs')
    pairs = rope.rotated_size // 2
    if parsed.rope_type == "longrope" and not len(parsed.short_factor) == len(parsed.long_factor) == pairs:
        raise _unsupported(where, f'"short_factor" and "long_factor" must each hold {pairs} numbers')
    return rope


def _without_nulls(section: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in section.items() if value is not None}


def _is_off(key: str, value: object) -> bool:
    if key in _NEUTRAL:
        return value == _NEUTRAL[key]
    return value is None or value is False


def _unread_settings(raw: Mapping[str, Any], family: Family, where: str) -> tuple[str, ...]:
    read = {*_Settings.model_fields, *_EVERY_FAMILY_READS, *family.settings, *family.bias_settings}
    unread = []
    for key, value in raw.items():
        if key in read or _is_off(key, value) or _HARMLESS.fullmatch(key):
            continue
        if _MATHS.search(key.lower()):
            raise InputError(
                f'the config.json of {where} sets "{key}" to {json.dumps(value)[:60]}, '
                f"which Inlay does not implement for {family.model_type} models.",
                "if that setting does not change what the model computes, remove it in a local copy",
            )
        unread.append(key)
    return tuple(unread)
