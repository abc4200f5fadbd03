"""The end of a build: run real samples on the emulator, and hold them to the reference CPU and to float."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.backends.onnx_session import open_on_cpu
from inlay.backends.qnn import provider
from inlay.backends.qnn.jobs import Trial
from inlay.bundle.manifest import Graph, NetworkGraph
from inlay.graph.closeness import Closeness
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.tensors import fed_as
from inlay.load.samples import Sample, Samples
from inlay.pipeline.network.plans import Plan
from inlay.pipeline.network.variants import Variant
from inlay.results import OutputScore, SampleRun

# The emulator parts from the reference CPU when it is this much further from float, and is not close anyway.
MARGIN_DB, CLOSE_DB = 8.0, 30.0
POOR_DB = 15.0
_SAME_IN_FLOAT_DB = 50.0
_COUNTS, _MULTIPLY_ADDS = range(1, 9), 1e9  # about a second of the emulator's time


def parts_from(emulated: OutputScore, reference: OutputScore) -> bool:
    return emulated.sqnr_db < min(reference.sqnr_db - MARGIN_DB, CLOSE_DB)


def scored(graph: str, ours: Sequence[Sample], expected: Sequence[Sample]) -> list[OutputScore]:
    scores = {name: Closeness() for name in ours[0]}
    for mine, theirs in zip(ours, expected, strict=True):
        for name, score in scores.items():
            score.add(mine[name], theirs[name])
    return [OutputScore(name, each.sqnr_db, each.cosine, each.top1, graph) for name, each in scores.items()]


def closing_samples(plan: Plan, data: Samples) -> list[Sample]:
    return plan.samples_worth(data, _MULTIPLY_ADDS, _COUNTS)


def changed_by_rewriting(variant: Variant, samples: Sequence[Sample], original: Sequence[Sample]) -> list[str]:
    """Warnings. A quantized original rounds where the rewritten float graph does not, so it gets none."""
    if variant.given:
        return []
    runs = map(CpuModel(variant.model.clone()).run, samples)
    rewritten = [{spec.name: spec.shaped(run[spec.name]) for spec in variant.outputs} for run in runs]
    return [
        f'THE REWRITTEN MODEL DIFFERS: in float, "{score.name}" of {variant.name} is {score.sqnr_db:.1f} dB '
        "from the original. Unless the model draws random numbers, that is a fault of Inlay's."
        for score in scored(variant.name, rewritten, original)
        if score.sqnr_db < _SAME_IN_FLOAT_DB
    ]


@dataclass(frozen=True)
class _Run:
    graph: str
    trial: Trial
    expected: list[Sample]
    on_cpu: list[OutputScore]


class SampleCheck:
    """Each NPU stage is fed what the float model gives it, so a fault shows in the stage that has it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._runs: dict[str, _Run] = {}
        self._sources: list[str] = []
        self._warnings: list[str] = []

    def add(self, plan: Plan, graph: NetworkGraph, data: Samples) -> None:
        self._sources.append(data.name)
        tensors = closing_samples(plan, data)
        self._warnings += changed_by_rewriting(plan.variant, tensors, list(map(plan.variant.open_reference(), tensors)))
        for stage, files in zip(plan.stages(), graph.stages, strict=True):
            expected = list(map(CpuModel(extract(stage.nodes, graph.name)).run, tensors))
            if isinstance(files, Graph):
                self._add_stage(graph.name, files, tensors, expected)
            tensors = [known | made for known, made in zip(tensors, expected, strict=True)]

    def _add_stage(self, graph: str, files: Graph, tensors: Sequence[Sample], expected: list[Sample]) -> None:
        session = open_on_cpu(self._folder / files.portable)
        feeds = [fed_as(session.input_shapes, each) for each in tensors]
        inputs, outputs = (str(self._scratch / f"{len(self._runs)}.{side}.npz") for side in ("in", "out"))
        np.savez(inputs, *(np.stack([each[name] for each in feeds]) for name in session.input_shapes))
        on_cpu = scored(graph, list(map(session.run, feeds)), expected)
        self._runs[files.compiled] = _Run(
            graph, Trial(graph=files.portable, inputs=inputs, outputs=outputs), expected, on_cpu
        )

    @property
    def trials(self) -> Mapping[str, Trial]:
        return {wrapper: run.trial for wrapper, run in self._runs.items()} if provider.has_emulator() else {}

    def result(self) -> tuple[SampleRun | None, list[str]]:
        """Once the compiler has run the trials."""
        if not self._runs:
            return None, self._warnings
        on_cpu = tuple(score for run in self._runs.values() for score in run.on_cpu)
        data = ", ".join(dict.fromkeys(self._sources))
        if not self.trials:
            result = SampleRun("cpu", data, on_cpu, on_cpu, agrees=None)
        else:
            emulated = tuple(score for run in self._runs.values() for score in _emulated(run))
            result = SampleRun("emulator", data, emulated, on_cpu, not any(map(parts_from, emulated, on_cpu)))
        return result, [*self._warnings, *_warnings(result)]


def _emulated(run: _Run) -> list[OutputScore]:
    with np.load(str(run.trial.outputs)) as stored:
        columns = dict(zip(run.expected[0], stored.values(), strict=True))
    samples = [
        {name: np.asarray(array[index]) for name, array in columns.items()} for index in range(len(run.expected))
    ]
    return scored(run.graph, samples, run.expected)


def _warnings(result: SampleRun) -> Iterator[str]:
    for ours, reference in zip(result.outputs, result.on_reference_cpu, strict=True):
        if parts_from(ours, reference):
            yield (
                f'THE EMULATOR PARTS FROM THE REFERENCE: "{ours.name}" of {ours.graph} has {ours.sqnr_db:.1f} dB, '
                f"and {reference.sqnr_db:.1f} dB on the reference CPU. Do not ship this bundle. "
                "`inlay verify --on emulator` names the layer; a recipe can move it to fp16 or to the CPU."
            )
        elif ours.sqnr_db < POOR_DB:
            yield (
                f'THE RESULT IS FAR FROM FLOAT: "{ours.name}" of {ours.graph} has only {ours.sqnr_db:.1f} dB. '
                "`inlay verify` names the layers; try a higher --precision."
            )
