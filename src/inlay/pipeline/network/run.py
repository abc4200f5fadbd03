"""`inlay run --input`: samples in, and an .npz of outputs out."""

from __future__ import annotations

import time
import zipfile
from pathlib import Path

import numpy as np

from inlay import progress
from inlay.bundle.folder import Bundle
from inlay.files import written_whole
from inlay.graph.arrays import Array
from inlay.pipeline.network.verify import fitting_samples, recipe_of
from inlay.results import NetworkRunResult
from inlay.runtime.loading import On, choose_place, what_runs
from inlay.runtime.network import graphs_named, refuse_several
from inlay.runtime.session import Session


def run_samples(folder: Path, data: Path, output: Path, on: On, name: str | None, power: str) -> NetworkRunResult:
    bundle = Bundle.open(folder)
    found = fitting_samples(graphs_named(bundle.manifest.network.graphs, name), [data], recipe_of(bundle))
    # Where batch sizes differ, the graph that takes the samples as they are stacked is the one that was meant.
    found = {graph: samples for graph, samples in found.items() if samples.is_stacked} or found
    refuse_several(list(found))
    ((graph, samples),), place, warnings = found.items(), choose_place(bundle, on), []
    with written_whole(output, unless_it_is=data) as draft, Session(folder, on=place, power=power) as session:
        started, runs = time.perf_counter(), []
        with progress.step("run", samples.count) as advance:
            for sample in samples:
                runs.append(session.run(sample, graph=graph.name))
                advance(1)
        seconds, arrays = round(time.perf_counter() - started, 2), dict[str, Array]()
        for spec in graph.outputs:
            each = [run[spec.name] for run in runs]
            if len({array.shape for array in each}) == 1:
                arrays[spec.name] = np.stack(each)
            else:
                arrays[spec.name], arrays[f"{spec.name}.shape"] = _padded(each), np.array([a.shape for a in each])
                warnings.append(
                    f'"{spec.name}" differs in size, so zeros fill it up; "{spec.name}.shape" has the sizes.'
                )
        with zipfile.ZipFile(draft, "w") as archive:  # numpy.savez would take an output named "file" for its argument.
            for key, array in arrays.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
    shapes = {key: array.shape for key, array in arrays.items()}
    return NetworkRunResult(
        place, what_runs(bundle, place), graph.name, len(runs), str(output), shapes, seconds, tuple(warnings)
    )


def _padded(arrays: list[Array]) -> Array:
    largest = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(array, [(0, room) for room in largest - array.shape]) for array in arrays])
