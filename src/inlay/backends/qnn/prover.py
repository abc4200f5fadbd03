"""Run and estimate the plans among which `auto` chooses."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.binaries import compilers_at_once
from inlay.backends.qnn.child import side_by_side
from inlay.backends.qnn.estimate import estimate_graph
from inlay.backends.qnn.reference import as_on_the_htp
from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.spec import Hexagon, stand_in_for
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.store import WeightStore
from inlay.place.plan import Plan
from inlay.progress import Advance
from inlay.quantize.qdq import write_qdq


class HtpProver:
    def __init__(self, chip: Hexagon) -> None:
        self._chip = chip

    def on_cpu(self, plan: Plan) -> CpuModel:
        model = plan.component.model.clone()
        write_qdq(model, HtpScheme.of(self._chip, plan))
        as_on_the_htp(model, narrows_integers=False)  # The graph has the CPU's stages too.
        return CpuModel(model)

    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        if (stand_in := stand_in_for(self._chip)) is None:
            return None
        plans = [(index, plan) for index, graphs in enumerate(models) for plan in graphs]
        stages = [(index, plan, stage) for index, plan in plans for stage in plan.stages() if stage.on_npu]
        with scratch_folder() as scratch, progress.step("estimate each precision", len(stages)) as advance:
            files = [scratch / f"{number}.onnx" for number in range(len(stages))]
            for (_, plan, stage), file in zip(stages, files, strict=True):
                model = extract(stage.nodes, file.stem)
                write_qdq(model, HtpScheme.of(self._chip, plan))
                WeightStore(file.with_suffix(".data")).take_weights(model.graph)
                ir.save(model, file)
            tasks = [functools.partial(_cycles, file, stand_in, advance) for file in files]
            found = side_by_side(tasks, compilers_at_once([(file, 1) for file in files]))
        totals = [0] * len(models)
        for (index, *_), cycles in zip(stages, found, strict=True):
            totals[index] += cycles
        return totals


def _cycles(file: Path, chip: Hexagon, advance: Advance) -> int:
    """A graph that the compiler fails on counts as slower than any that it takes."""
    try:
        return estimate_graph(file, chip, advance).cycles or 0
    except VendorError:
        return sys.maxsize
