"""The `genai_config.json` with which stock onnxruntime-genai drives the graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from inlay.llm import interface

CONFIG = "genai_config.json"


@dataclass(frozen=True)
class Stage:
    name: str
    runs_on: Literal["prompt", "token", "both"]
    file: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    session_options: Mapping[str, Any]


def pipeline_config(
    stages: Sequence[Stage],
    *,
    vocab_size: int,
    layers: int,
    kv_heads: int,
    head_size: int,
    context_length: int,
    prefill_length: int,
    end_tokens: Sequence[int],
) -> dict[str, Any]:
    keys, values = interface.CacheTensor("k", "%d"), interface.CacheTensor("v", "%d")
    return {
        "model": {
            "type": "decoder-pipeline",
            "vocab_size": vocab_size,
            "context_length": context_length,
            "pad_token_id": interface.PAD_TOKEN,
            "eos_token_id": list(end_tokens),
            "decoder": {
                "head_size": head_size,
                "num_key_value_heads": kv_heads,
                "num_hidden_layers": layers,
                "sliding_window": {
                    "window_size": prefill_length,
                    "alignment": "left",
                    "slide_key_value_cache": False,
                    # Naming no real layer keeps version 0.16.0 from shrinking the cache to the window.
                    "layers": [layers],
                },
                "inputs": {"past_key_names": keys.past, "past_value_names": values.past},
                "outputs": {"present_key_names": keys.present, "present_value_names": values.present},
                "pipeline": [{stage.name: _entry(stage) for stage in stages}],
            },
        },
        "search": {"max_length": context_length, "past_present_share_buffer": True, "do_sample": False},
    }


def _entry(stage: Stage) -> dict[str, Any]:
    entry: dict[str, Any] = {"filename": stage.file, "inputs": list(stage.inputs), "outputs": list(stage.outputs)}
    if stage.runs_on == "prompt":
        entry["run_on_token_gen"] = False
    if stage.runs_on == "token":
        entry["run_on_prompt"] = False
    if interface.NEXT_START in stage.outputs:
        entry["output_names_forwarder"] = {interface.NEXT_START: interface.START}
    if stage.session_options:
        entry["session_options"] = dict(stage.session_options)
    return entry
