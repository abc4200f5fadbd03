"""Read a model's config.json. Every setting is used, known to be harmless, refused, or reported."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.models.blocks.block import Block
from inlay.models.families import FAMILIES, Family
from inlay.models.rope import SCALINGS, Rope, RopeSettings, TabledRope

_Size = Annotated[int, Field(ge=1, le=2**24)]

# Training, generation defaults and bookkeeping: none of these changes what a forward pass computes.
_HARMLESS = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|_token_ids|_version)|model_type|architectures|auto_map|(torch_)?dtype"
    r"|initializer_range|use_cache|pretraining_tp|is_llama_config|transformers\.js_config|attn_implementation"
    r"|output_(attentions|hidden_states)|pruned_heads|chunk_size_feed_forward|id2label|label2id|return_dict"
)
# A setting that we do not know, with one of these words in its name, is taken to change the maths.
_MATHS = re.compile(
    r"rope|rotary|alibi|position|window|attn|attention|causal|head|layer|norm|eps|bias|mlp|ffn|act|expert|moe|quant"
    r"|spars|scal|mult|mup|cap|clip|clamp|logit|embed|residual|dim|size|factor|interleave|sink|qk"
)
_NEUTRAL = {"is_causal": True, "interpolate_factor": 1}
_EVERY_FAMILY_READS = ("rope_scaling", "rope_parameters", "rope_theta", "partial_rotary_factor")


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: int = Field(ge=1, le=512)
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: int = Field(2048, ge=2)
    original_max_position_embeddings: int | None = None
    rms_norm_eps: float = Field(1e-6, ge=0)
    tie_word_embeddings: bool = False


class _WindowSettings(BaseModel):
    sliding_window: int | None = Field(None, ge=1)
    use_sliding_window: bool = True
    max_window_layers: int = 0
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None


@dataclass(frozen=True)
class DecoderConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    tied_embeddings: bool
    biased: frozenset[str]
    rope: Rope | TabledRope
    # For each layer, how many positions a token sees, itself included; None for all of them.
    attention_windows: tuple[int | None, ...]
    unread_settings: tuple[str, ...]

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.family.blocks

    def projection_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] of each of a layer's projections."""
        return {name: shape for block in self.blocks for name, shape in block.projection_shapes(self).items()}

    def norms(self) -> dict[str, tuple[str, int]]:
        """Each norm module of a checkpoint's layer, with its name here and its size."""
        return {module: norm for block in self.blocks for module, norm in block.norms(self).items()}

    @property
    def weights_in_the_head(self) -> int:
        return self.vocab_size * self.hidden_size

    @property
    def weights_in_a_layer(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.projection_shapes().values())

    def attention_window(self, context_length: int) -> int:
        """The one window that every layer has within this context; the layers share a mask."""
        windows = {min(window or context_length, context_length) for window in self.attention_windows}
        if len(windows) > 1:
            raise InputError(
                f'"sliding_window" is {min(windows)} in only some layers ("layer_types", "max_window_layers"), '
                "which Inlay does not implement.",
                f"use --context-length {min(windows)} or less, where the window changes nothing",
            )
        return windows.pop()


def parse_config(raw: Mapping[str, Any], where: str) -> DecoderConfig:
    family = _family(raw, where)
    given = {**family.defaults, **raw}
    try:
        settings = _Settings.model_validate(given)
        head_size = settings.head_dim or settings.hidden_size // settings.num_attention_heads
        rope = _rope(given, family, settings, head_size, where)
        windows = _windows(given, family, settings.num_hidden_layers)
    except ValidationError as error:
        raise _unsupported(where, describe_invalid(error)) from None
    kv_heads = settings.num_key_value_heads or settings.num_attention_heads
    if settings.num_attention_heads % kv_heads:
        raise _unsupported(where, f'"num_key_value_heads" ({kv_heads}) does not divide "num_attention_heads"')
    if len(windows) != settings.num_hidden_layers:
        raise _unsupported(where, f'"layer_types" names {len(windows)} of {settings.num_hidden_layers} layers')
    optional_biases = (name for key, names in family.bias_settings.items() if given.get(key) for name in names)
    return DecoderConfig(
        family=family,
        vocab_size=settings.vocab_size,
        hidden_size=settings.hidden_size,
        intermediate_size=settings.intermediate_size,
        layers=settings.num_hidden_layers,
        heads=settings.num_attention_heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=settings.rms_norm_eps,
        tied_embeddings=settings.tie_word_embeddings,
        biased=frozenset((*family.biased, *optional_biases)),
        rope=rope,
        attention_windows=windows,
        unread_settings=_unread_settings(raw, family, where),
    )


def _unsupported(where: str, fault: str) -> InputError:
    return InputError(f"in the config.json of {where}, {fault}.", "correct the setting, or choose another model")


def _family(raw: Mapping[str, Any], where: str) -> Family:
    model_type = raw.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f'{where} has "model_type": {json.dumps(model_type)}, a family that Inlay does not know.',
            f"choose a model of one of these families: {', '.join(FAMILIES)}",
        )
    family = FAMILIES[model_type]
    architectures = raw.get("architectures") or [family.architecture]
    if str(architectures).lower() != str([family.architecture]).lower():
        raise _unsupported(where, f'"architectures" is {json.dumps(architectures)}, not {family.architecture}')
    return family


def _rope(given: Mapping[str, Any], family: Family, settings: _Settings, head_size: int, where: str) -> Rope:
    key = "rope_scaling" if given.get("rope_scaling") else "rope_parameters"
    nested = given.get(key) or {}
    if not isinstance(nested, dict):
        raise _unsupported(where, f'"{key}" is not an object')
    merged = {
        "rope_theta": given.get("rope_theta"),
        "partial_rotary_factor": given.get("partial_rotary_factor"),
        "original_max_position_embeddings": settings.max_position_embeddings,
        **{name: value for name, value in nested.items() if value is not None},
    }
    if settings.original_max_position_embeddings:
        merged["original_max_position_embeddings"] = settings.original_max_position_embeddings
    older_type = merged.pop("type", "default")
    rope_type = str(merged.get("rope_type", older_type))
    merged["rope_type"] = family.rope_aliases.get(rope_type, rope_type)
    if merged["rope_type"] not in SCALINGS:
        raise _unsupported(where, f'"{key}" has the type "{rope_type}"; Inlay implements {", ".join(SCALINGS)}')
    parsed = RopeSettings.model_validate({name: value for name, value in merged.items() if value is not None})
    rope = Rope(parsed, head_size, settings.max_position_embeddings)
    if parsed.partial_rotary_factor != 1 and not family.partial_rotary:
        raise _unsupported(where, f'"partial_rotary_factor" is not 1, which no {family.model_type} model has')
    if rope.rotated_size % 2 or not rope.rotated_size:
        raise _unsupported(where, f'"head_dim" leaves {rope.rotated_size} channels to rotate, and they go in pairs')
    pairs = rope.rotated_size // 2
    if parsed.rope_type == "longrope" and not len(parsed.short_factor) == len(parsed.long_factor) == pairs:
        raise _unsupported(where, f'"short_factor" and "long_factor" must each hold {pairs} numbers')
    return rope


def _windows(given: Mapping[str, Any], family: Family, layers: int) -> tuple[int | None, ...]:
    settings = _WindowSettings.model_validate({key: given[key] for key in family.settings if key in given})
    window = settings.sliding_window if settings.use_sliding_window else None
    if settings.layer_types is not None:
        return tuple(window if kind == "sliding_attention" else None for kind in settings.layer_types)
    return tuple(window if layer >= settings.max_window_layers else None for layer in range(layers))


def _unread_settings(raw: Mapping[str, Any], family: Family, where: str) -> tuple[str, ...]:
    read = {*_Settings.model_fields, *_EVERY_FAMILY_READS, *family.settings, *family.bias_settings}
    unread = []
    for key, value in raw.items():
        is_off = value == _NEUTRAL[key] if key in _NEUTRAL else value is None or value is False
        if key in read or is_off or _HARMLESS.fullmatch(key):
            continue
        if key == "quantization_config":
            raise InputError(
                f'{where} is already quantized: its config.json has "quantization_config".',
                "name the bf16, fp16 or fp32 model that it was made from",
            )
        if _MATHS.search(key.lower()):
            raise InputError(
                f'the config.json of {where} sets "{key}" to {json.dumps(value)[:60]}, '
                f"which Inlay does not implement for {family.model_type} models.",
                "if that setting does not change what the model computes, remove it in a local copy",
            )
        unread.append(key)
    return tuple(unread)
