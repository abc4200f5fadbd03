"""Run and estimate the plans among which `auto` chooses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from inlay import progress
from inlay.backends.cpu.integer_form import move_integers
from inlay.backends.qnn import provider
from inlay.backends.qnn.child import run_in_parallel
from inlay.backends.qnn.compiler_room import compilers_at_once
from inlay.backends.qnn.estimate import estimate_graph
from inlay.backends.qnn.reference import as_on_the_htp
from inlay.backends.qnn.scheme import HtpScheme
from inlay.backends.qnn.spec import Hexagon, stand_in_for
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.store import WeightStore
from inlay.graph.values import made_by, operand
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.place.verdicts import decide
from inlay.progress import Advance
from inlay.quantize.evaluator import FAILED_TO_COMPILE, Evaluator, Options
from inlay.quantize.policy import EITHER_WIDTH
from inlay.quantize.qdq import write_qdq
from inlay.rewrite.editor import remove_dead


class _NpuStage(NamedTuple):
    model_index: int
    plan: Plan
    nodes: Sequence[ir.Node]


class HtpEvaluator(Evaluator):
    goal_db = 30.0
    slack_db = 1.0

    def __init__(self, chip: Hexagon) -> None:
        self._chip = chip

    def options(self, plan: Plan) -> Options:
        options = {}
        for node, decision in plan.decisions.items():
            if not decision.precisions or plan.requests(node) != EITHER_WIDTH:
                continue
            precisions = list(decision.precisions)
            for precision in decide(node, plan.rules, ["fp16"], plan.refusals).precisions:
                if precision not in precisions:
                    precisions.append(precision)
            options[node] = precisions
        return options

    def outputs(self, plan: Plan, samples: Sequence[Sample]) -> list[Sample]:
        model = self._on_cpu(plan)
        return [plan.component.shaped(model.run(sample)) for sample in samples]

    def _on_cpu(self, plan: Plan) -> CpuModel:
        model = plan.component.model.clone()
        write_qdq(model, HtpScheme.of(self._chip, plan))
        # The graph has the CPU's stages too, whose integers keep their 64 bits.
        as_on_the_htp(model, narrows_integers=False)
        _look_up_before_dequantizing(model.graph)
        return CpuModel(model)

    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        stand_in = stand_in_for(self._chip)
        if stand_in is None or not provider.has_cost_model():
            return None
        stages = _npu_stages(models)
        with scratch_folder() as scratch, progress.step("estimate each precision", len(stages)) as advance:
            tasks = []
            sizes = []
            for number, stage in enumerate(stages):
                file = scratch / f"{number}.onnx"
                self._write(stage, file)
                tasks.append(functools.partial(_cycles, file, stand_in, advance))
                sizes.append((file, 1))
            stage_cycles = run_in_parallel(tasks, compilers_at_once(sizes))
        totals = [0] * len(models)
        for stage, cycles in zip(stages, stage_cycles, strict=True):
            totals[stage.model_index] += cycles
        return totals

    def _write(self, stage: _NpuStage, file: Path) -> None:
        model = extract(stage.nodes, file.stem)
        write_qdq(model, HtpScheme.of(self._chip, stage.plan))
        WeightStore(file.with_suffix(".data")).take_weights(model.graph)
        ir.save(model, file)


def _look_up_before_dequantizing(graph: ir.Graph) -> None:
    """The result is the same, and a run no longer dequantizes a whole embedding table for a few of its rows."""
    lookups = [node for node in graph if node.op_type == "Gather"]
    for lookup in lookups:
        dequantizer = made_by(operand(lookup), "DequantizeLinear")
        if dequantizer is not None:
            move_integers(lookup)
            remove_dead(graph, [dequantizer])


def _npu_stages(models: Sequence[Sequence[Plan]]) -> list[_NpuStage]:
    stages = []
    for model_index, plans in enumerate(models):
        for plan in plans:
            for stage in plan.stages():
                if stage.on_npu:
                    stages.append(_NpuStage(model_index, plan, stage.nodes))
    return stages


def _cycles(file: Path, chip: Hexagon, advance: Advance) -> int:
    try:
        return estimate_graph(file, chip, advance).cycles or 0
    except VendorError:
        return FAILED_TO_COMPILE
