"""What a task gives a back end for an export: how an application uses the bundle, and inputs to prove it with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from inlay.backends.loader import Loader
from inlay.backends.stored_runs import StageRun, stage_runs
from inlay.errors import InputError
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.dataset import Sample
from inlay.results import Place


class TrialInputs(NamedTuple):
    """Components that run in turn. Each reads, by name, the `inputs` and what those before it gave."""

    components: Sequence[str]
    inputs: Sample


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
