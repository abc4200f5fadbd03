"""Write an LLM's portable graphs, and the stages that stay on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.bundle import layout
from inlay.bundle.manifest import Llm
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages, decoder, interface
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.quantize_llm import quantize_llm
from inlay.quantize.qdq import insert_qdq, quantize_outputs


def write_graphs(
    folder: Path, llm: Llm, parts: Sequence[decoder.Part], weights: DecoderWeights, sequences: Sequence[Sequence[int]]
) -> None:
    config, context = weights.config, llm.context_length
    store, host_store = WeightStore(folder / layout.PORTABLE_DATA), WeightStore(folder / layout.PREPARE_DATA)
    quantized = quantize_llm(weights, sequences, context, store, host_store)
    with progress.step("write the graphs", len(parts)) as advance:
        prepare = cpu_stages.build_prepare(config, context, quantized.mask_value, host_store)
        quantize_outputs(prepare, quantized.encodings)
        ir.save(prepare, folder / llm.prepare)
        ir.save(cpu_stages.build_write(config, context, ir.DataType.UINT8), folder / llm.write)
        for part, files in zip(parts, llm.parts, strict=True):
            for graph, tokens in ((files.prefill, llm.prefill_length), (files.decode, 1)):
                model = decoder.build_decoder(config, part, tokens, context, Path(graph.portable).stem)
                # onnxruntime-genai reads integer logits as garbage, with no error.
                insert_qdq(model, quantized.encodings, store, float_outputs=[interface.LOGITS])
                ir.save(model, folder / graph.portable)
            advance(1)
