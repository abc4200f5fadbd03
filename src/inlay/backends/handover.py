"""What a task gives a back end for an export: how an application uses the bundle, and inputs to prove it with."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from inlay.backends.loader import Loader
from inlay.backends.stored_runs import StageRun, stage_runs
from inlay.errors import InputError
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.dataset import Sample
from inlay.results import Place

if TYPE_CHECKING:
    from inlay.graph.expressions import HostGraph, RunNetwork


class TrialInputs(NamedTuple):
    """Components that run in turn. Each reads, by name, the `inputs` and what those before it gave."""

    components: Sequence[str]
    inputs: Sample


class TaskExample(NamedTuple):
    """One item as an application holds it, and the component's inputs that Inlay's own steps make of it."""

    held: Sample
    encoded: Sample


class TaskGraph(NamedTuple):
    """The host's steps around one component. `write` adds them to a graph, and calls for the network between them."""

    component: str
    write: Callable[[HostGraph, RunNetwork], None]
    example: Callable[[], TaskExample]


class TaskProgram(NamedTuple):
    """A Python program that does what cannot be a graph. It opens a model with `sessions.open_session(FILE)`."""

    file: str
    source: bytes
    # These follow the file's name in a command.
    arguments: str
    # It needs these from pip, beside the runtime.
    packages: Sequence[str]


@dataclass(frozen=True)
class WholeTask:
    """What an export has so that an application need write none of the task's steps."""

    # The first takes the most. Any others are quicker, for a smaller item.
    graphs: Sequence[TaskGraph] = ()
    program: TaskProgram | None = None
    # These say what is left to the application, and why it cannot be a graph.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Handover:
    # These libraries run the task in an application.
    opened_by: str
    # These tell how to prepare the inputs and read the outputs. They give the model's own names as JSON strings.
    notes: Sequence[str]
    # This is a function so that a chip that has no use for trials never pays for them.
    trials: Callable[[], Sequence[TrialInputs]]
    is_users_sample: bool = False
    # This is set if the bundle knows how a photo becomes its input.
    photos: Preprocessing | None = None
    # This is set for a pipeline of onnxruntime-genai whose tokenizer has one.
    has_chat_template: bool = False
    task: WholeTask = WholeTask(notes=["There is no task.onnx, as the task does not give its steps as a graph."])


def refuse_sample(folder: Path, sample: Path | None) -> None:
    """This is for a self-test that cannot hold a sample of the user's."""
    if sample:
        raise InputError(f"the self-test of {folder} has an input of its own.", "leave out --sample")


def trial_runs(loader: Loader, place: Place, trials: Sequence[TrialInputs]) -> Iterator[tuple[str, list[StageRun]]]:
    """The name of each component that is tried, and what went into and out of its stages."""
    names: list[str] = []
    for trial in trials:
        names += trial.components
    loaded = loader.load(place, dict.fromkeys(names))
    try:
        for trial in trials:
            tensors = dict(trial.inputs)
            for name in trial.components:
                runs = list(stage_runs(loaded.components[name], tensors))
                for run in runs:
                    tensors.update(run.outputs)
                yield name, runs
    finally:
        for session in loaded.sessions:
            session.close()
