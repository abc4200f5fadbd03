"""Ask Qualcomm's compiler what it makes of graphs, and its emulator what they compute. A crash is an answer too."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from inlay.backends.qnn import provider
from inlay.backends.qnn.child import WorkerError, events
from inlay.backends.qnn.jobs import Outcome, Trial, TrialJob
from inlay.logs import vendor_log


def try_graphs(trials: Sequence[Trial], options: dict[str, str], folder: Path) -> Iterator[Outcome]:
    """One outcome a trial, in order. Paths are from `folder`."""
    provider.plugin()
    done = 0
    while done < len(trials):
        job = TrialJob(folder=folder, trials=trials[done:], provider_options=options)
        try:
            with contextlib.closing(events(job, vendor_log())) as answers:
                for event in answers:
                    if event.outcome:
                        done += 1
                        yield event.outcome
        except WorkerError as failure:
            if done < len(trials):
                done += 1
                yield Outcome(error=f"it {failure}")
