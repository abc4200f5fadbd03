"""What a task gives a back end for an export: how an application uses the bundle, and inputs to prove it with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from inlay.backends.loader import Loader
from inlay.backends.stored_runs import StageRun, stage_runs
from inlay.load.media.preprocessing import Preprocessing
from inlay.load.samples.dataset import Sample
from inlay.results import Place


class TrialInputs(NamedTuple):
    """Components that run in turn. Each reads, by name, the `inputs` and what those before it gave."""

    components: Sequence[str]
    inputs: Sample


@dataclass(frozen=True)
class Handover:
    opened_by: str  # the libraries that run the task in an application
    notes: Sequence[str]  # on preparing the inputs and reading the outputs, with the model's own names as JSON strings
    trials: Callable[[], Sequence[TrialInputs]]  # which a chip that has no use for them never pays for
    is_users_sample: bool = False
    photos: Preprocessing | None = None  # if the bundle knows how a photo becomes its input


def trial_runs(loader: Loader, place: Place, trials: Sequence[TrialInputs]) -> Iterator[tuple[str, list[StageRun]]]:
    """The name of each component that is tried, and what went into and out of its stages."""
    loaded = loader.load(place, dict.fromkeys(name for trial in trials for name in trial.components))
    try:
        for trial in trials:
            tensors = dict(trial.inputs)
            for name in trial.components:
                runs = list(stage_runs(loaded.components[name], tensors))
                tensors |= {key: array for run in runs for key, array in run.outputs.items()}
                yield name, runs
    finally:
        for session in loaded.sessions:
            session.close()
