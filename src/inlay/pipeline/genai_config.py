"""Describe a bundle's graphs to onnxruntime-genai."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from inlay.backends.qnn import provider
from inlay.bundle.manifest import Llm
from inlay.files import json_bytes
from inlay.llm import genai
from inlay.targets import Target


def write_genai_config(folder: Path, llm: Llm, target: Target) -> None:
    def stage(runs_on: Literal["prompt", "token", "both"], file: str, options: Mapping[str, Any]) -> genai.Stage:
        graph = ir.load(folder / file).graph
        inputs, outputs = ([str(value.name) for value in side] for side in (graph.inputs, graph.outputs))
        return genai.Stage(Path(file).stem, runs_on, file, inputs, outputs, options)

    on_npu = {
        **provider.NO_CPU_FALLBACK,
        **provider.SHARE_CONTEXTS,
        "provider_options": [{"qnn": provider.htp_options(target)}],
    }
    stages = [
        stage("both", llm.prepare, {}),
        *(stage("prompt", part.prefill.compiled, on_npu) for part in llm.parts),
        *(stage("token", part.decode.compiled, on_npu) for part in llm.parts),
        stage("both", llm.write, {}),
    ]
    config = genai.pipeline_config(
        stages,
        vocab_size=llm.vocab_size,
        layers=llm.layers,
        kv_heads=llm.kv_heads,
        head_size=llm.head_size,
        context_length=llm.context_length,
        prefill_length=llm.prefill_length,
        end_tokens=llm.end_tokens,
    )
    (folder / genai.CONFIG).write_bytes(json_bytes(config))
