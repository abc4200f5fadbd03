"""The `genai_config.json` with which stock onnxruntime-genai drives the graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from inlay.llm import interface

CONFIG = "genai_config.json"
PIPELINE = "decoder-pipeline"

RunsOn = Literal["prompt", "token", "both"]

# What describes the graph that the pipeline replaces, or a way to run it that static graphs rule out.
_REPLACED_IN_DECODER = ("filename", "inputs", "outputs", "sliding_window", "pipeline", "session_options")
_REPLACED_IN_STAGE = ("run_on_prompt", "run_on_token_gen", "session_options")
_REPLACED_IN_SEARCH = ("chunk_size",)


@dataclass(frozen=True)
class Stage:
    name: str
    runs_on: RunsOn
    file: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    settings: Mapping[str, str]
    uses_qnn: bool


@dataclass(frozen=True)
class Pipeline:
    stages: Sequence[Stage]
    qnn_options: Mapping[str, str] | None
    # Every session setting and provider option that Inlay ever writes. Any other is the user's.
    managed_keys: frozenset[str]
    vocab_size: int
    layers: int
    kv_heads: int
    head_size: int
    context_length: int
    prefill_length: int
    end_tokens: Sequence[int]


def pipeline_config(pipeline: Pipeline, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Whatever `earlier` holds beyond the pipeline, such as search settings or a power mode, is kept."""
    model = _section(earlier, "model")
    decoder = _section(model, "decoder")
    shared = _section(decoder, "session_options")
    listed = decoder.get("pipeline")
    earlier_stages = listed[0] if isinstance(listed, list) and listed and isinstance(listed[0], dict) else {}
    stages = {
        stage.name: _entry(stage, pipeline, _section(earlier_stages, stage.name), shared) for stage in pipeline.stages
    }
    keys, values = interface.CacheTensor("k", "%d"), interface.CacheTensor("v", "%d")
    return {
        **earlier,
        "model": {
            **({"eos_token_id": list(pipeline.end_tokens)} if pipeline.end_tokens else {}),
            **model,
            "type": PIPELINE,
            "vocab_size": pipeline.vocab_size,
            "context_length": pipeline.context_length,
            "pad_token_id": interface.PAD_TOKEN,
            "decoder": {
                **_without(decoder, _REPLACED_IN_DECODER),
                "head_size": pipeline.head_size,
                "num_key_value_heads": pipeline.kv_heads,
                "num_hidden_layers": pipeline.layers,
                # No stage runs with these, but it is here that genai looks to tell the GPU from the NPU.
                "session_options": _session_options([shared], {}, pipeline.qnn_options, pipeline.managed_keys),
                "sliding_window": {
                    "window_size": pipeline.prefill_length,
                    "alignment": "left",
                    "slide_key_value_cache": False,
                    # Naming no real layer keeps version 0.16.0 from shrinking the cache to the window.
                    "layers": [pipeline.layers],
                },
                "inputs": {"past_key_names": keys.past, "past_value_names": values.past},
                "outputs": {"present_key_names": keys.present, "present_value_names": values.present},
                "pipeline": [stages],
            },
        },
        "search": {
            **_without(_section(earlier, "search"), _REPLACED_IN_SEARCH),
            "max_length": pipeline.context_length,
            "past_present_share_buffer": True,
        },
    }


def _entry(stage: Stage, pipeline: Pipeline, earlier: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    entry = _without(earlier, _REPLACED_IN_STAGE)
    entry |= {"filename": stage.file, "inputs": list(stage.inputs), "outputs": list(stage.outputs)}
    if stage.runs_on != "both":
        entry["run_on_token_gen" if stage.runs_on == "prompt" else "run_on_prompt"] = False
    if interface.NEXT_START in stage.outputs:
        entry["output_names_forwarder"] = {interface.NEXT_START: interface.START}
    inherited = [shared, _section(earlier, "session_options")]
    qnn = pipeline.qnn_options if stage.uses_qnn else None
    return entry | {"session_options": _session_options(inherited, stage.settings, qnn, pipeline.managed_keys)}


def _session_options(
    earlier: Sequence[Mapping[str, Any]],
    settings: Mapping[str, str],
    qnn: Mapping[str, str] | None,
    managed: frozenset[str],
) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    kept_qnn: dict[str, Any] = {}
    for options in earlier:
        kept |= _without(options, (*managed, "provider_options"))
        providers = options.get("provider_options")
        for provider in providers if isinstance(providers, list) else []:
            if isinstance(provider, dict):
                kept_qnn |= _without(_section(provider, "qnn") or _section(provider, "QNN"), tuple(managed))
    return {**kept, **settings, "provider_options": [] if qnn is None else [{"qnn": {**kept_qnn, **qnn}}]}


def _section(document: Mapping[str, Any], key: str) -> dict[str, Any]:
    section = document.get(key)
    return section if isinstance(section, dict) else {}


def _without(section: Mapping[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in keys}
