"""The memory and disk that a build will need, so that one which cannot fit says so at the start."""

from __future__ import annotations

import shutil
from pathlib import Path

from inlay import resources
from inlay.bundle.staging import require_space
from inlay.errors import InputError
from inlay.llm.config import DecoderConfig
from inlay.pipeline import cache
from inlay.pipeline.llm.compile_parts import compiler_memory
from inlay.pipeline.llm.plan import Plan

_FLOAT = 4


def require_memory(config: DecoderConfig, plan: Plan, tokens: int) -> None:
    resources.require_memory(_quantizing_memory(config, plan, tokens), "quantizing this model")
    if plan.backend == "npu":
        table = config.vocab_size * config.hidden_size
        largest = max(len(part.layers) * config.weights_in_a_layer + part.has_head * table for part in plan.parts)
        graphs = len(plan.context_lengths) * (1 + (plan.prefill_length > 1))
        resources.require_memory(compiler_memory(largest, graphs), "compiling this model")


def require_disk(config: DecoderConfig, plan: Plan, folder: Path, output: Path, kept: cache.Entry) -> None:
    table = config.vocab_size * config.hidden_size
    weights = config.layers * config.weights_in_a_layer + table
    in_graphs = weights * {"fp16": 2, "w8a16": 1, "w4a16": (plan.budget or 4.5) / 8}[plan.precision]
    embedding = table * (2 if plan.precision == "fp16" else 1)
    compiled = in_graphs if plan.backend == "npu" else 0
    bundle = int(in_graphs + compiled + embedding)
    require_space(folder, bundle, output)
    steps = 1.5 * weights if plan.budget else in_graphs
    needed = max(int(steps + embedding) - kept.bytes, 0) + int(compiled)
    needed += bundle if kept.folder.stat().st_dev == folder.stat().st_dev else 0
    if (free := shutil.disk_usage(kept.folder).free) < needed:
        raise InputError(
            f"the disk that holds {kept.folder.parent} is too full: the build needs about {needed / 1e6:,.0f} MB "
            f"there, and {free / 1e6:,.0f} MB are free.",
            f"run `inlay cache --clear`, free some space, or set {cache.FOLDER_VARIABLE} to a folder on another disk",
        )


def _quantizing_memory(config: DecoderConfig, plan: Plan, tokens: int) -> int:
    """A layer's floats are held twice, as the graph reads them transposed. So are the head's, beside its codes."""
    hidden, inner = config.hidden_size, config.intermediate_size
    in_layer = 2.5 * config.weights_in_a_layer + 4 * tokens * hidden
    if plan.compensates:
        in_layer += tokens * (3 * hidden + 2 * inner) + 5 * inner**2
    in_head = config.vocab_size * (2.3 * hidden + 1024)
    return int(_FLOAT * max(in_layer, in_head))
