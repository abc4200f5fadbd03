"""Ask Qualcomm's compiler what it makes of graphs, and its emulator what they compute. A crash is an answer too."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from inlay.backends.qnn import provider
from inlay.backends.qnn.child import WorkerError, events
from inlay.backends.qnn.jobs import JobOutcome, Trial, TrialJob
from inlay.graph.arrays import Array
from inlay.load.samples.dataset import Sample
from inlay.logs import vendor_log


def try_graphs(trials: Sequence[Trial], options: dict[str, str], folder: Path) -> Iterator[JobOutcome]:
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
            # The worker died on the next trial, and a new one takes the rest.
            if done < len(trials):
                done += 1
                yield JobOutcome(error=f"it {failure}")


def trial_on(graph: str, samples: Sequence[Sample], stem: Path) -> Trial:
    """A trial that runs these samples, whose arrays are in the order of the graph's inputs."""
    arrays = []
    for name in samples[0]:
        arrays.append(np.stack([sample[name] for sample in samples]))
    inputs = f"{stem}.in.npz"
    np.savez(inputs, *arrays)
    return Trial(graph=graph, inputs=inputs, outputs=f"{stem}.out.npz")


def outputs_of(trial: Trial) -> list[list[Array]]:
    """For each sample of a finished trial, the graph's outputs in order."""
    with np.load(str(trial.outputs)) as stored:
        outputs = list(stored.values())
    by_sample = []
    for index in range(len(outputs[0])):
        by_sample.append([np.asarray(output[index]) for output in outputs])
    return by_sample
