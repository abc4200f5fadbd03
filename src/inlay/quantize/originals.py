"""The outputs of the user's own model, to which `auto` and a build's check hold the bundle."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from inlay import resources
from inlay.component import Component
from inlay.load.samples.dataset import Sample

Run = Callable[[Sample], Sample]


class OriginalOutputs:
    """They are kept, as a repair changes the bundle and not the model, and a TFLite file can take seconds a sample."""

    def __init__(self) -> None:
        self._kept: dict[Component, tuple[Sequence[Sample], list[Sample]]] = {}

    def of(self, component: Component, samples: Sequence[Sample]) -> list[Sample]:
        if component not in self._kept or not _are_equal(self._kept[component][0], samples):
            self._kept[component] = samples, _run(component, samples)
        return self._kept[component][1]


def _are_equal(earlier: Sequence[Sample], samples: Sequence[Sample]) -> bool:
    if len(earlier) != len(samples):
        return False
    for old, new in zip(earlier, samples, strict=True):
        if not all(np.array_equal(old[name], new[name]) for name in new):
            return False
    return True


def _run(component: Component, samples: Sequence[Sample]) -> list[Sample]:
    if component.tflite:
        return run_side_by_side(component, component.open_reference, samples)
    run = component.open_reference()
    return [run(sample) for sample in samples]


def run_side_by_side(component: Component, open_run: Callable[[], Run], samples: Sequence[Sample]) -> list[Sample]:
    """LiteRT's reference kernels use one core, so samples that no state links are shared out among several sessions."""
    sessions = 1
    if not component.state:
        sessions = min(resources.cores(), len(samples))
    runs = [open_run() for _ in range(sessions)]
    if sessions == 1:
        return [runs[0](sample) for sample in samples]

    outputs: list[Sample] = []
    with ThreadPoolExecutor(sessions) as pool:
        # A round at a time, so that an interrupt waits for one sample at most.
        for start in range(0, len(samples), sessions):
            pairs = zip(runs, samples[start : start + sessions], strict=False)
            running = [pool.submit(run, sample) for run, sample in pairs]
            outputs += [future.result() for future in running]
    return outputs
