"""Open a folder that onnxruntime-genai's model builder wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from pydantic import BaseModel, StrictInt, ValidationError

from inlay.errors import InputError, describe_invalid
from inlay.files import read_json_object
from inlay.load.models import onnx_file
from inlay.load.models.export_graph import ExportAttention, ExportGraph, recognize
from inlay.load.models.export_reference import ExportReference
from inlay.load.models.export_weights import ExportWeights, constant_input, read_floats, unexpected
from inlay.load.models.generation_config import GenerationConfig, read_genai_search
from inlay.load.models.source import GENAI_CONFIG, GENAI_PIPELINE, Source
from inlay.models.blocks.attention import SelfAttention
from inlay.models.blocks.mlp import GatedMlp
from inlay.models.config import DecoderConfig
from inlay.models.families import Family
from inlay.models.layer_spec import LayerSpec
from inlay.models.rope import RopeTable, TabledRope
from inlay.models.tokenizer import Tokenizer

_SAME_EXPORT = "use the genai_config.json that was written with this model"


class _Outputs(BaseModel):
    logits: str = "logits"


class _Decoder(BaseModel):
    filename: str
    outputs: _Outputs = _Outputs()
    head_size: int | None = None
    hidden_size: int | None = None
    num_attention_heads: int | None = None
    num_key_value_heads: int | None = None
    num_hidden_layers: int | None = None


class _Model(BaseModel):
    type: str
    vocab_size: int | None = None
    eos_token_id: StrictInt | list[StrictInt] = []
    decoder: _Decoder


class _Config(BaseModel):
    model: _Model
    search: dict[str, Any] = {}


@dataclass(frozen=True)
class GenaiExport:
    source: Source
    tokenizer: Tokenizer
    end_tokens: tuple[int, ...]
    generation: GenerationConfig
    _weights: ExportWeights
    _decoder: _Decoder
    _files: tuple[Path, ...]

    @property
    def config(self) -> DecoderConfig:
        return self._weights.config

    @property
    def is_quantized(self) -> bool:
        return self._weights.is_quantized

    def weights(self) -> ExportWeights:
        return self._weights

    def model_files(self) -> list[Path]:
        return list(self._files)

    def reference(self) -> ExportReference:
        path = self.source.folder / self._decoder.filename
        return ExportReference(path, self._decoder.outputs.logits, self.config)


def open_export(source: Source) -> GenaiExport:
    config_path = source.folder / GENAI_CONFIG
    raw = read_json_object(config_path)
    declared = _declared(raw, source.name)
    path = onnx_file.inside(source.folder, declared.decoder.filename, config_path)
    source.fetch([declared.decoder.filename])
    if not path.is_file():
        raise InputError(f"{config_path} names {declared.decoder.filename}, which is not there.", _SAME_EXPORT)
    model = onnx_file.read_model(path)
    data_files = onnx_file.data_files(model, path)
    source.fetch([data.relative_to(source.folder).as_posix() for data in data_files])
    onnx_file.check_data_files(model, path)

    outputs = {value.name: value for value in model.graph.outputs}
    logits_name = declared.decoder.outputs.logits
    if logits_name not in outputs:
        raise InputError(f'{path} has no output "{logits_name}".', "export it with its output head")
    found = recognize(outputs[logits_name])
    config = _describe(found, declared.type)
    _check_shapes(found, config)
    _check_declared(declared, config, source.name)

    end_tokens = declared.eos_token_id
    if not isinstance(end_tokens, list):
        end_tokens = [end_tokens]
    weights = ExportWeights(config, found.embedding, found.layers, found.final_norm, found.head)
    files = (config_path, path, *sorted(data_files))
    tokenizer = Tokenizer.from_model(source.folder, config.vocab_size)
    generation = read_genai_search(raw.get("search", {}), source.name, config.vocab_size)
    return GenaiExport(source, tokenizer, tuple(end_tokens), generation, weights, declared.decoder, files)


def _declared(raw: Mapping[str, Any], where: str) -> _Model:
    if isinstance(raw.get("model"), dict) and raw["model"].get("type") == GENAI_PIPELINE:
        raise InputError(
            f"{where} is already a pipeline of static graphs.",
            "build from the model that it was made from; `inlay compile` moves a bundle to another chip",
        )
    try:
        return _Config.model_validate(raw).model
    except ValidationError as error:
        raise InputError(f"in the {GENAI_CONFIG} of {where}, {describe_invalid(error)}.", _SAME_EXPORT) from None


def _describe(found: ExportGraph, model_type: str) -> DecoderConfig:
    if len(found.attentions) != 1 or len(found.epsilons) != 1:
        fault = "follows no layers, or layers that differ in their heads, rotary tables or epsilon"
        raise unexpected(found.head.matrix.node, fault)
    (attention,) = found.attentions
    (epsilon,) = found.epsilons
    first = found.layers[0]
    rope = _rope(attention)
    biased = set()
    for layer in found.layers:
        for name, projection in layer.projections.items():
            if projection.bias is not None:
                biased.add(name)
    family = Family(model_type, architecture="", blocks=(SelfAttention(qk_norm="q" in first.norms), GatedMlp()))
    vocab_size, hidden_size = found.head.shape
    specs = []
    for index, window in enumerate(found.windows):
        spec = LayerSpec(
            index=index,
            blocks=family.blocks,
            hidden_size=hidden_size,
            intermediate_size=first.projections["up"].shape[0],
            norm_epsilon=epsilon,
            biased=frozenset(biased),
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            attention_scale=attention.head_size**-0.5,
            rope=rope,
            window=window,
        )
        specs.append(spec)
    return DecoderConfig(
        family=family,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=rope.max_positions,
        norm_epsilon=epsilon,
        tied_embeddings=False,
        specs=tuple(specs),
    )


def _rope(attention: ExportAttention) -> TabledRope:
    """The export's rotary table. For LongRoPE, an If chooses between a short one and a long one."""
    head_size = attention.head_size
    choice = attention.cos.producer()
    if choice is None or choice.op_type != "If":
        return TabledRope(head_size, _rope_table(attention.cos, attention.sin, head_size))

    comparison = None
    if choice.inputs[0] is not None:
        comparison = choice.inputs[0].producer()
    if comparison is None or comparison.op_type != "Greater" or list(choice.outputs) != [attention.cos, attention.sin]:
        raise unexpected(choice, "does not choose between a short and a long rotary table")
    short_cos, short_sin = choice.attributes["else_branch"].as_graph().outputs
    short = _rope_table(short_cos, short_sin, head_size)
    long_cos, long_sin = choice.attributes["then_branch"].as_graph().outputs
    long = _rope_table(long_cos, long_sin, head_size)
    limit = int(read_floats(constant_input(comparison, 1)).item())
    return TabledRope(head_size, RopeTable(short.cos[:limit], short.sin[:limit]), long)


def _rope_table(cos: ir.Value, sin: ir.Value, head_size: int) -> RopeTable:
    cos_tensor = ir.convenience.get_const_tensor(cos)
    sin_tensor = ir.convenience.get_const_tensor(sin)
    if cos_tensor is None or sin_tensor is None:
        raise unexpected(cos.producer(), "makes the rotary tables, which should be constants")
    cosines = read_floats(cos_tensor)
    sines = read_floats(sin_tensor)
    if cosines.ndim != 2 or cosines.shape != sines.shape or not 0 < 2 * cosines.shape[1] <= head_size:
        raise unexpected(None, f"is a rotary table of shape {list(cosines.shape)}")

    # For providers with no If, the builder puts LongRoPE's long table below the short one. It starts at angle 0.
    restarts = np.flatnonzero(~sines[1:].any(axis=1))
    end = len(sines)
    if restarts.size:
        end = int(restarts[0]) + 1
    return RopeTable(cosines[:end], sines[:end])


def _check_shapes(found: ExportGraph, config: DecoderConfig) -> None:
    for layer, spec in zip(found.layers, config.specs, strict=True):
        expected_norms = {name: (size,) for name, size in spec.norms().values()}
        for name, shape in spec.projection_shapes().items():
            projection = layer.projections[name]
            if projection.shape != shape:
                raise unexpected(projection.matrix.node, f"has a weight of {projection.shape}, not {shape}")
        norms = {name: tuple(scale.shape) for name, scale in layer.norms.items()}
        if norms != expected_norms:
            raise unexpected(layer.projections["o"].matrix.node, "is in a layer whose norms have other shapes")
    table = found.embedding
    if (table.rows, table.columns) != found.head.shape or tuple(found.final_norm.shape) != (config.hidden_size,):
        raise unexpected(table.node, "has a table that does not fit the output head")
    if found.head.bias is not None:
        raise unexpected(found.head.matrix.node, "gives the logits a bias")


def _check_declared(declared: _Model, config: DecoderConfig, where: str) -> None:
    settings = {"vocab_size": declared.vocab_size, **declared.decoder.model_dump()}
    # An export's layers all have the same heads.
    spec = config.specs[0]
    facts = {
        "vocab_size": config.vocab_size,
        "head_size": spec.head_size,
        "hidden_size": config.hidden_size,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "num_hidden_layers": config.layers,
    }
    for name, fact in facts.items():
        if settings[name] not in (None, fact):
            raise InputError(
                f'the {GENAI_CONFIG} of {where} has "{name}": {settings[name]}, and its model has {fact}.', _SAME_EXPORT
            )
