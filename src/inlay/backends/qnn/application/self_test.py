"""An export's `selftest` folder: a C++ program, inputs, and the outputs that a device must give for them."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np
import onnx
import onnx_ir as ir

from inlay import progress
from inlay.backends.cpu.onnx_session import REFERENCE_SETTINGS, OnnxSession, session_options
from inlay.backends.handover import Handover, TrialInputs, trial_runs
from inlay.backends.loader import Loader
from inlay.backends.qnn import provider
from inlay.backends.qnn.application.models import session_settings
from inlay.backends.qnn.application.task_models import TaskModel, host_steps_alone
from inlay.backends.stored_runs import StageRun, is_quick_to_emulate
from inlay.bundle.manifest import Manifest
from inlay.bundle.pending import PendingBundle
from inlay.errors import VendorError
from inlay.graph.arrays import Array
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_static, name_of
from inlay.load.samples.dataset import Sample
from inlay.quantize.judge import WRONG_DB
from inlay.results import Place

FOLDER = "selftest"
_PROGRAM = ("selftest.cpp", "CMakeLists.txt")
# A chip should give its emulator's very integers, and round fp16 nearly alike. The CPU rounds otherwise throughout.
_LEAST_DB: dict[Place, float] = {"emulator": 30, "cpu": WRONG_DB}
# Another processor may round a float of the host's steps otherwise, and so give a pixel another label.
_LEAST_DB_OF_THE_HOST = 30


@dataclass(frozen=True)
class SelfTest:
    """Where the self-test's expected outputs come from, which is None if the export has no self-test."""

    expected_from: Place | None
    warnings: Sequence[str] = ()

    @property
    def least_db(self) -> float:
        return _LEAST_DB[self.expected_from or "cpu"]


def write_self_test(
    pending: PendingBundle,
    manifest: Manifest,
    models: Mapping[str, str],
    tasks: Sequence[TaskModel],
    options: Mapping[str, str],
    handover: Handover,
    source: Loader,
) -> SelfTest:
    is_shared = manifest.compiled is None or manifest.compiled.bytes_saved_by_sharing != 0
    has_portable = bool(source.manifest.size("portable")) or not manifest.binaries
    can_emulate = manifest.backend == "npu" and provider.has_emulator() and not is_shared
    if not has_portable and not can_emulate:
        return SelfTest(None, ["The export has no self-test; one of the bundle that it came from would."])
    place: Place = "cpu"
    if can_emulate and (not has_portable or is_quick_to_emulate(source.bundle)):
        place = "emulator"
    self_test = SelfTest(place)
    try:
        with progress.step("make the self-test"), progress.silenced():
            trials = handover.trials()
            runs = dict(trial_runs(source, place, trials))
            tried_tasks = [_try_task(pending, task, source, place, trials, runs) for task in tasks]
    except VendorError as error:
        if handover.is_users_sample:
            raise
        return SelfTest(None, [f"The export has no self-test, as a made-up input fails: {error.cause} Give --sample."])

    cases = _Cases(pending, self_test.least_db)
    for key, value in options.items():
        cases.add("option", _quoted(key), _quoted(value))
    for key, value in session_settings(pending.folder, models.values()).items():
        cases.add("setting", _quoted(key), _quoted(value))
    if is_shared:
        cases.add("shared_weights")
    _add_graphs(cases, manifest, models, runs)
    for task, (host_steps, tensors) in zip(tasks, tried_tasks, strict=True):
        cases.add_task(_kind_of(manifest, task.steps.component), task, tensors)
        cases.add_host_steps(f"{FOLDER}/host_steps_of_{task.file}", host_steps, tensors)
    pending.add(f"{FOLDER}/cases.txt", "application").write_bytes("".join(cases.lines).encode())
    for name in _PROGRAM:
        content = resources.files(__package__).joinpath(FOLDER, name).read_bytes()
        pending.add(f"{FOLDER}/{name}", "application").write_bytes(content)
    return self_test


class _Cases:
    """The statements that selftest.cpp describes, and their tensors' files."""

    def __init__(self, pending: PendingBundle, least_db: float) -> None:
        self._pending = pending
        self._least_db = least_db
        self.lines: list[str] = []

    def add(self, *words: object) -> None:
        self.lines.append(" ".join(str(word) for word in words) + "\n")

    def add_graph(self, kind: str, file: str, runs: Sequence[StageRun]) -> None:
        """With no runs, the graph is only opened."""
        self.add(kind, _quoted(file))
        if not runs:
            return
        graph = ir.load(self._pending.folder / file).graph
        tensors = _tensors_of(runs)
        for _, array in _as_held(graph.inputs, tensors):
            self.add("input", *self._stored(array))
        for value, array in _as_held(graph.outputs, tensors):
            is_chosen = array.dtype.name in ("bool", "int32", "int64") or not is_static(value)
            self.add("output", *self._stored(array), f"{self._least_db:g}", int(is_chosen))

    def add_task(self, kind: str, task: TaskModel, tensors: Sample) -> None:
        self.add(kind, _quoted(task.file))
        for edge in task.inputs.values():
            self.add("input", *self._stored(tensors[edge.name]))
        for edge in task.outputs.values():
            self.add("output", *self._stored(tensors[edge.name]), f"{self._least_db:g}", int(not edge.is_steady))

    def add_host_steps(self, file: str, model: ir.Model, tensors: Sample) -> None:
        """These are given the network's expected outputs, so no rounding of a chip's excuses another answer."""
        ir.save(model, self._pending.add(file, "application"))
        self.add("cpu_model", _quoted(file))
        for value in model.graph.inputs:
            self.add("input", *self._stored(tensors[name_of(value)]))
        for value in model.graph.outputs:
            self.add("output", *self._stored(tensors[name_of(value)]), _LEAST_DB_OF_THE_HOST, 0)

    def _stored(self, array: Array) -> tuple[object, ...]:
        """Write the tensor's file, and return its type, rank, sizes and file name."""
        if array.dtype == object:
            content = "".join(f"{text}\0" for text in array.flat).encode()
        elif array.size > 1 and array.min() == array.max():
            # A tensor of one value throughout, such as an empty cache, is stored as that value.
            content = array.flat[:1].tobytes()
        else:
            content = array.tobytes()
        # A file is named by its content, as a stage's output is often the next one's input.
        name = f"data/{hashlib.sha256(content).hexdigest()[:16]}.bin"
        self._pending.add(f"{FOLDER}/{name}", "application").write_bytes(content)
        return onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim, *array.shape, _quoted(name)


def _add_graphs(
    cases: _Cases, manifest: Manifest, models: Mapping[str, str], runs: Mapping[str, Sequence[StageRun]]
) -> None:
    """Add each compiled stage by itself, and then each whole model. `models` and `runs` are by component."""
    # Where a stage ran more than once, its last run is the one that is kept.
    by_stage = {}
    for component_runs in runs.values():
        for run in component_runs:
            by_stage[run.stage.portable] = [run]
    for stage in manifest.stages:
        if stage.compiled:
            cases.add_graph("stage", manifest.device_file(stage), by_stage.get(stage.portable, []))
    for name, file in models.items():
        cases.add_graph(_kind_of(manifest, name), file, runs.get(name, []))


def _kind_of(manifest: Manifest, component: str) -> str:
    return "model" if manifest.components[component].partitions else "cpu_model"


def _try_task(
    pending: PendingBundle,
    task: TaskModel,
    source: Loader,
    place: Place,
    trials: Sequence[TrialInputs],
    runs: Mapping[str, Sequence[StageRun]],
) -> tuple[ir.Model, Sample]:
    """The task's steps on the host, and every tensor from its item to its answer.

    The network's inputs come from Inlay's own preprocessing, and not from those steps.
    """
    component = task.steps.component
    example = task.steps.example()
    if not any(component in trial.components and _holds(trial.inputs, example.encoded) for trial in trials):
        runs = dict(trial_runs(source, place, [TrialInputs([component], example.encoded)]))
    tensors = _tensors_of(runs[component])
    for name, edge in task.inputs.items():
        tensors[edge.name] = example.held[name]

    host_steps = host_steps_alone(pending.folder, source.manifest.components[component], task)
    content = ir.to_proto(host_steps).SerializeToString()
    session = OnnxSession(pending.folder / task.file, session_options(REFERENCE_SETTINGS), content)
    return host_steps, session.run(tensors) | tensors


def _holds(sample: Sample, part: Sample) -> bool:
    return all(name in sample and np.array_equal(sample[name], array) for name, array in part.items())


def _tensors_of(runs: Sequence[StageRun]) -> Sample:
    """An input is as the first stage to read it got it, and an output as the last stage to write it left it."""
    tensors: Sample = {}
    for run in reversed(runs):
        tensors.update(run.inputs)
    for run in runs:
        tensors.update(run.outputs)
    return tensors


def _as_held(edges: Sequence[ir.Value], tensors: Sample) -> Iterator[tuple[ir.Value, Array]]:
    """Each of a graph's inputs or outputs, with its tensor in the shape that the graph holds it in."""
    shapes = {name_of(value): list(value.shape or ()) for value in edges}
    held = fed_as(shapes, tensors)
    for value in edges:
        yield value, np.asarray(held[name_of(value)])


def _quoted(text: str) -> str:
    """The text as C++'s std::quoted reads it."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
