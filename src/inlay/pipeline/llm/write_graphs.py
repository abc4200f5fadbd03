"""Write an LLM's portable graphs, and the stages that stay on the CPU."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from inlay import progress
from inlay.bundle.manifest import Llm
from inlay.llm import cpu_stages
from inlay.llm.decoder import Part
from inlay.pipeline.llm.plan import Plan
from inlay.pipeline.llm.quantization import Assembly


def write_graphs(folder: Path, assembly: Assembly, plan: Plan, llm: Llm) -> None:
    config, longest = assembly.form.config, llm.context_length

    def write(file: str, part: Part, tokens: int, context: int, *, last_only: bool = False) -> None:
        model = assembly.builder(assembly.form, tokens, context, Path(file).stem).build(part, last_only=last_only)
        assembly.lower_decoder(model)
        ir.save(model, folder / file)

    with progress.step("write the graphs", len(plan.parts) * len(llm.contexts)) as advance:
        prepare = cpu_stages.build_prepare(config, longest, assembly.mask_value, assembly.tables)
        assembly.lower_prepare(prepare)
        ir.save(prepare, folder / llm.prepare)
        dtype = ir.DataType.from_numpy(np.dtype(llm.cache_dtype))
        writer = cpu_stages.build_write(config, longest, dtype, keys_are_columns=llm.keys_are_columns)
        ir.save(writer, folder / llm.write)
        if llm.window_head:
            write(llm.window_head, Part(range(config.layers, config.layers), has_head=True), llm.prefill_length, 0)
        for context, parts in llm.contexts.items():
            for part, files in zip(plan.parts, parts, strict=True):
                write(files.decode.portable, part, 1, context)
                if files.prefill != files.decode:
                    write(files.prefill.portable, part, llm.prefill_length, context, last_only=True)
                advance(1)
