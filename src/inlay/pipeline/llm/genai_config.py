"""Describe a bundle's graphs to onnxruntime-genai."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from inlay.backends.onnx_session import REFERENCE_SETTINGS
from inlay.backends.qnn import provider
from inlay.bundle.manifest import Manifest, graphs_of
from inlay.files import json_bytes
from inlay.llm import genai


def write_genai_config(folder: Path, manifest: Manifest, earlier: Mapping[str, Any], *, for_cpu: bool = False) -> None:
    """Point the pipeline at the compiled graphs if the bundle has them, and else at the portable ones."""
    llm = manifest.llm

    def stage(runs_on: genai.RunsOn, file: str, *, uses_qnn: bool) -> genai.Stage:
        graph = ir.load(folder / file).graph
        inputs, outputs = ([str(value.name) for value in side] for side in (graph.inputs, graph.outputs))
        settings = provider.NO_CPU_FALLBACK if uses_qnn else REFERENCE_SETTINGS
        return genai.Stage(Path(file).stem, runs_on, file, inputs, outputs, settings, uses_qnn)

    stages = [stage("both", llm.prepare, uses_qnn=False)]
    for graph in graphs_of(llm.parts):  # genai knows one context length
        prefills, decodes = (any(graph == getattr(part, kind) for part in llm.parts) for kind in ("prefill", "decode"))
        runs_on: genai.RunsOn = "both" if prefills and decodes else "prompt" if prefills else "token"
        stages.append(stage(runs_on, manifest.device_file(graph), uses_qnn=not for_cpu))
    stages.append(stage("both", llm.write, uses_qnn=False))
    pipeline = genai.Pipeline(
        stages,
        qnn_options=None if for_cpu else provider.provider_options(manifest.backend, manifest.hexagon),
        managed_keys=frozenset((*REFERENCE_SETTINGS, *provider.NO_CPU_FALLBACK, *provider.OPTION_NAMES)),
        vocab_size=llm.vocab_size,
        layers=llm.layers,
        kv_heads=llm.kv_heads,
        head_size=llm.head_size,
        context_length=llm.context_length,
        prefill_length=llm.prefill_length,
        end_tokens=llm.end_tokens,
    )
    (folder / genai.CONFIG).write_bytes(json_bytes(genai.pipeline_config(pipeline, earlier)))
