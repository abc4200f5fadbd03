"""`inlay run --input`: samples in, and an .npz of outputs out."""

import time
import zipfile
from collections.abc import Sequence

import numpy as np

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.files import written_whole
from inlay.graph.arrays import Array
from inlay.load.samples.dataset import Sample
from inlay.results import NetworkRunResult, Place
from inlay.tasklib.networks.runner import graphs_named, refuse_several
from inlay.tasklib.networks.samples import fitting_samples
from inlay.tasklib.tools import RunOptions

_CLEARED = (
    "Each sample is a whole sequence, so the model's state was cleared before it. Firmware and inlay.Session keep it "
    "until they are reset, as --state carry does."
)


def run_to_npz(loader: Loader, place: Place, options: RunOptions) -> NetworkRunResult:
    if options.output is None:
        raise InputError("run takes samples and a file for the outputs.", "give --input PATH --output FILE.npz")
    found = fitting_samples(loader.bundle, graphs_named(loader.manifest.components, options.graph), [options.input])
    # Where batch sizes differ, the graph that takes the samples as they are stacked is the one that was meant.
    found = {graph: samples for graph, samples in found.items() if samples.is_stacked} or found
    refuse_several(found)
    ((graph, samples),) = found.items()

    is_sequence = loader.manifest.components[graph].state == "sequence"
    clears_state = options.state == "clear" or (options.state is None and is_sequence)
    with written_whole(options.output, unless_it_is=options.input) as draft, options.open_session() as session:
        started = time.perf_counter()
        runs: list[Sample] = []
        with progress.step("run", samples.count) as advance:
            for sample in samples:
                if clears_state and runs:
                    session.reset()
                runs.append(session.run(sample, graph=graph))
                advance(1)
        seconds = round(time.perf_counter() - started, 2)
        arrays, notes = _stacked(runs)
        notes = (*samples.notes, *session.clipping, *notes)
        notes += (_CLEARED,) * (clears_state and options.state is None and len(runs) > 1)
        with zipfile.ZipFile(draft, "w") as archive:  # numpy.savez would take an output named "file" for its argument.
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    shapes = {key: array.shape for key, array in arrays.items()}
    return NetworkRunResult(
        place, loader.describe(place), graph, len(runs), str(options.output), shapes, seconds, notes
    )


def _stacked(runs: Sequence[Sample]) -> tuple[dict[str, Array], tuple[str, ...]]:
    """One array for each output, with the samples along a new first axis, and warnings."""
    arrays = {}
    notes = []
    for name in runs[0]:
        shapes = np.array([run[name].shape for run in runs])
        if (shapes == shapes[0]).all():
            arrays[name] = np.stack([run[name] for run in runs])
            continue
        room = shapes.max(axis=0) - shapes
        arrays[name] = np.stack([np.pad(run[name], [(0, n) for n in ns]) for run, ns in zip(runs, room, strict=True)])
        arrays[f"{name}.shape"] = shapes
        notes.append(f'"{name}" differs in size, so zeros fill it up; "{name}.shape" has the sizes.')
    return arrays, tuple(notes)
