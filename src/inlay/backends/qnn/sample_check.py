"""The end of a build: run real samples on the emulator, and hold them to the reference CPU and to float."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from inlay.backends.onnx_session import open_on_cpu
from inlay.backends.qnn import provider
from inlay.backends.qnn.jobs import Trial
from inlay.bundle.manifest import StoredStage
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.tensors import fed_as
from inlay.load.samples import Sample
from inlay.place.plan import Plan
from inlay.quantize.compare import POOR_DB, ClosingSamples, differs_from_reference, scored
from inlay.results import OutputScore, SampleRun


@dataclass(frozen=True)
class _StageRun:
    graph: str
    trial: Trial
    expected: list[Sample]
    on_cpu: list[OutputScore]


class StageCheck:
    """Runs each NPU stage on what the float model gives it, so that a fault shows in the stage that has it."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch
        self._runs: dict[str, _StageRun] = {}
        self._sources: list[str] = []
        self._warnings: list[str] = []

    def add(self, plan: Plan, stored: Sequence[StoredStage]) -> None:
        samples = ClosingSamples(plan)
        self._sources.append(samples.name)
        self._warnings += samples.rewriting_warnings()
        tensors = samples.inputs
        for stage, files in zip(plan.stages(), stored, strict=True):
            expected = list(map(CpuModel(extract(stage.nodes, plan.component.name)).run, tensors))
            if files.compiled:
                self._runs[files.compiled] = self._on_cpu(plan.component.name, files.portable, tensors, expected)
            tensors = [known | made for known, made in zip(tensors, expected, strict=True)]

    def _on_cpu(self, graph: str, file: str, tensors: Sequence[Sample], expected: list[Sample]) -> _StageRun:
        session = open_on_cpu(self._folder / file)
        feeds = [fed_as(session.input_shapes, each) for each in tensors]
        inputs, outputs = (str(self._scratch / f"{len(self._runs)}.{side}.npz") for side in ("in", "out"))
        np.savez(inputs, *(np.stack([each[name] for each in feeds]) for name in session.input_shapes))
        scores = scored(graph, expected[0], zip(map(session.run, feeds), expected, strict=True))
        return _StageRun(graph, Trial(graph=file, inputs=inputs, outputs=outputs), expected, scores)

    @property
    def trials(self) -> Mapping[str, Trial]:
        return {wrapper: run.trial for wrapper, run in self._runs.items()} if provider.has_emulator() else {}

    def result(self) -> tuple[SampleRun | None, list[str]]:
        """The scores and the warnings, once the compiler has run the trials."""
        if not self._runs:
            return None, self._warnings
        on_cpu = tuple(score for run in self._runs.values() for score in run.on_cpu)
        data = ", ".join(dict.fromkeys(self._sources))
        if not self.trials:
            result = SampleRun("cpu", data, on_cpu, on_cpu, agrees=None)
        else:
            emulated = tuple(score for run in self._runs.values() for score in _emulated(run))
            result = SampleRun(
                "emulator", data, emulated, on_cpu, not any(map(differs_from_reference, emulated, on_cpu))
            )
        return result, [*self._warnings, *_warnings(result)]


def _emulated(run: _StageRun) -> list[OutputScore]:
    with np.load(str(run.trial.outputs)) as stored:
        columns = dict(zip(run.expected[0], stored.values(), strict=True))
    ours = ({name: np.asarray(array[index]) for name, array in columns.items()} for index in range(len(run.expected)))
    return scored(run.graph, columns, zip(ours, run.expected, strict=True))


def _warnings(result: SampleRun) -> Iterator[str]:
    for ours, reference in zip(result.outputs, result.on_reference_cpu, strict=True):
        if differs_from_reference(ours, reference):
            yield (
                f'THE EMULATOR DIFFERS FROM THE REFERENCE: "{ours.name}" of {ours.graph} has {ours.sqnr_db:.1f} dB, '
                f"and {reference.sqnr_db:.1f} dB on the reference CPU. Do not ship this bundle. "
                "`inlay verify --on emulator` names the layer; a recipe can move it to fp16 or to the CPU."
            )
        elif ours.sqnr_db < POOR_DB:
            yield (
                f'THE RESULT IS FAR FROM FLOAT: "{ours.name}" of {ours.graph} has only {ours.sqnr_db:.1f} dB. '
                "`inlay verify` names the layers; try a higher --precision."
            )
