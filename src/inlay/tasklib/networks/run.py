"""`inlay run --input`: samples in, and an .npz of outputs out."""

import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.backends.loader import Loader
from inlay.errors import InputError
from inlay.files import written_whole
from inlay.graph.arrays import Array
from inlay.load.samples.dataset import Sample, Samples
from inlay.results import Place, RunResult
from inlay.task_results import SavedArrays
from inlay.tasklib.networks.runner import graphs_named, refuse_several
from inlay.tasklib.networks.samples import fitting_samples
from inlay.tasklib.tools import RunOptions

_CLEARED = (
    "Each sample is a whole sequence, so the model's state was cleared before it. Firmware and inlay.Session keep it "
    "until they are reset, as --state carry does."
)


def run_to_npz(loader: Loader, place: Place, options: RunOptions) -> RunResult:
    if options.output is None:
        raise InputError("run takes samples and a file for the outputs.", "give --input PATH --output FILE.npz")
    graph, samples = _graph_and_samples(loader, options)
    is_cleared_unasked = options.state is None and loader.manifest.components[graph].state == "sequence"
    clears_state = options.state == "clear" or is_cleared_unasked

    # The outputs are named in the way that the inputs are.
    names = {}
    if not samples.has_tensor_names:
        names = {spec.name: spec.public_name for spec in loader.manifest.components[graph].input_specs}
    with written_whole(options.output, unless_it_is=options.input) as file, options.open_session() as session:
        started = time.perf_counter()
        runs: list[Sample] = []
        with progress.step("run", samples.count) as advance:
            for sample in samples:
                if clears_state and runs:
                    session.reset()
                runs.append(session.run({names.get(name, name): array for name, array in sample.items()}, graph=graph))
                advance(1)
        seconds = round(time.perf_counter() - started, 2)
        arrays, on_padding = _stacked(runs)
        warnings = [*samples.notes, *session.clipping, *on_padding]
        _save(file, arrays)

    if is_cleared_unasked and len(runs) > 1:
        warnings.append(_CLEARED)
    shapes = {name: array.shape for name, array in arrays.items()}
    details = SavedArrays(graph, len(runs), str(options.output), shapes)
    return RunResult(place, loader.describe(place), seconds, tuple(warnings), details=details)


def _graph_and_samples(loader: Loader, options: RunOptions) -> tuple[str, Samples]:
    graphs = graphs_named(loader.manifest.components, options.graph)
    fitting = fitting_samples(loader.bundle, graphs, [options.input])
    # Where batch sizes differ, the graph that takes the samples as they are stacked is the one that was meant.
    stacked = {graph: samples for graph, samples in fitting.items() if samples.is_stacked}
    if stacked:
        fitting = stacked
    refuse_several(fitting)
    return fitting.popitem()


def _stacked(runs: Sequence[Sample]) -> tuple[dict[str, Array], list[str]]:
    """One array for each output, with the samples along a new first axis, and warnings."""
    arrays = {}
    warnings = []
    for name in runs[0]:
        outputs = [run[name] for run in runs]
        shapes = np.array([output.shape for output in outputs])
        if (shapes == shapes[0]).all():
            arrays[name] = np.stack(outputs)
            continue
        largest = shapes.max(axis=0)
        padded = []
        for output in outputs:
            padded.append(np.pad(output, [(0, missing) for missing in largest - output.shape]))
        arrays[name] = np.stack(padded)
        arrays[f"{name}.shape"] = shapes
        warnings.append(f'"{name}" differs in size, so zeros fill it up; "{name}.shape" has the sizes.')
    return arrays, warnings


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` would take an output named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
