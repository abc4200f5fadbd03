"""Quantize a language model step by step, going on from wherever an earlier build stopped."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.bundle import layout
from inlay.graph.store import WeightStore
from inlay.llm import cpu_stages
from inlay.llm.weights import DecoderWeights
from inlay.pipeline.cache import Entry
from inlay.pipeline.llm import sensitivity
from inlay.pipeline.llm.gpu_recipe import GpuAssembly, GpuRecipe
from inlay.pipeline.llm.npu_assembly import NpuAssembly
from inlay.pipeline.llm.npu_recipe import NpuRecipe
from inlay.pipeline.llm.npu_step import NpuStep
from inlay.pipeline.llm.plan import Plan

Assembly = NpuAssembly | GpuAssembly
_LOSSES = "losses"


class Quantization:
    def __init__(self, weights: DecoderWeights, plan: Plan, sequences: Sequence[Sequence[int]], kept: Entry) -> None:
        self._config, self._plan, self._kept = weights.config, plan, kept
        four_bit, context = plan.precision == "w4a16", plan.context_length
        self._recipe = (
            NpuRecipe(weights, sequences, context, four_bit=four_bit)
            if plan.backend == "npu"
            else GpuRecipe(weights, sequences, context, four_bit=four_bit, rounds_floats=plan.compensates)
        )
        self._steps = ["embedding", *(f"layer{index}" for index in range(self._config.layers)), "head"]
        self.bits_per_weight: float | None = None
        self.reused_steps = 0

    def finish_steps(self) -> None:
        recipe, kept, steps = self._recipe, self._kept, self._steps
        with progress.step("calibrate and quantize", len(steps)) as advance:
            done = len(list(itertools.takewhile(kept.has, steps)))
            if 0 < done < len(steps):
                if kept.has(_stream_into(steps[done])):
                    recipe.run.stream = kept.load(_stream_into(steps[done]))["stream"]
                else:
                    done = 0
            self.reused_steps = done
            advance(done)
            for number, step in list(enumerate(steps))[done:]:
                if step == steps[-1]:
                    arrays = recipe.head()
                else:
                    arrays = recipe.layer(number - 1) if number else recipe.embedding()
                    kept.save(_stream_into(steps[number + 1]), {"stream": recipe.run.stream})
                kept.save(step, arrays)
                del arrays
                kept.drop(_stream_into(step))
                advance(1)
        recipe.run.stream = recipe.run.stream[:0].copy()

    def assemble(self, folder: Path) -> Assembly:
        recipe, (first, *others) = self._recipe, self._steps
        store, tables = WeightStore(folder / layout.PORTABLE_DATA), WeightStore(folder / layout.PREPARE_DATA)
        if isinstance(recipe, GpuRecipe):
            assembly: Assembly = GpuAssembly(recipe, store, tables)
        else:
            assembly = NpuAssembly(recipe.form, store, tables)
            if self._plan.budget:
                self.bits_per_weight = round(assembly.spend(self._plan.budget, self._losses()), 3)
        with progress.step("store the weights"):
            cpu_stages.store_rotary(tables, recipe.run.rotary)
            assembly.add_embedding(self._kept.load(first))
            for step in others:
                assembly.add(self._kept.load(step))
        return assembly

    def _losses(self) -> dict[str, float]:
        def step_of(index: int) -> NpuStep:
            return NpuStep.of(self._kept.load(self._steps[index + 1]))

        if self._kept.has(_LOSSES):
            self.reused_steps += 1
        else:
            with progress.step("weigh the matrices", self._config.layers + 1) as advance:
                found = sensitivity.losses(self._config, self._recipe.run, step_of, advance)
            self._kept.save(_LOSSES, {name: np.array(loss) for name, loss in found.items()})
        return {name: float(loss) for name, loss in self._kept.load(_LOSSES).items()}


def _stream_into(step: str) -> str:
    return f"stream_into_{step}"
