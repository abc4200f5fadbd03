"""Write an LLM's portable graphs, and the stages that stay on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.bundle import layout
from inlay.bundle.manifest import Llm
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages, decoder
from inlay.load.llm import LlmSource
from inlay.pipeline.llm.gpu_recipe import GpuRecipe
from inlay.pipeline.llm.npu_recipe import NpuRecipe
from inlay.pipeline.llm.plan import Plan


def write_graphs(folder: Path, source: LlmSource, plan: Plan, llm: Llm, sequences: Sequence[Sequence[int]]) -> None:
    weights, config, context = source.weights(), source.config, llm.context_length
    store, tables = WeightStore(folder / layout.PORTABLE_DATA), WeightStore(folder / layout.PREPARE_DATA)
    recipe = (
        NpuRecipe(weights, store)
        if plan.backend == "npu"
        else GpuRecipe(weights, store, four_bit=plan.precision == "w4a16", source_is_quantized=source.is_quantized)
    )
    with progress.step("calibrate and quantize", config.layers + 2) as advance:
        recipe.start(sequences, context, tables)
        advance(1)
        for index in range(config.layers):
            recipe.add_layer(index)
            advance(1)
        recipe.add_head()
        advance(1)
    with progress.step("write the graphs", len(plan.parts)) as advance:
        prepare = cpu_stages.build_prepare(config, context, recipe.mask_value, tables)
        recipe.lower_prepare(prepare)
        ir.save(prepare, folder / llm.prepare)
        cache_dtype = ir.DataType.from_numpy(np.dtype(llm.cache_dtype))
        ir.save(cpu_stages.build_write(config, context, cache_dtype), folder / llm.write)
        for part, files in zip(plan.parts, llm.parts, strict=True):
            for file, tokens in {files.prefill.portable: llm.prefill_length, files.decode.portable: 1}.items():
                model = decoder.build_decoder(recipe.form, part, tokens, context, Path(file).stem)
                recipe.lower_decoder(model)
                ir.save(model, folder / file)
            advance(1)
