"""The finished steps of a decoder's quantization, in the build cache."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from inlay import cache, progress
from inlay.graph.arrays import Array
from inlay.models.predictions import Predictions
from inlay.quantize.decoder.layerwise import LayerwiseRun
from inlay.quantize.decoder.names import step_names

_PREDICTIONS = "predictions"


class LayerSteps:
    """Step 0 is the embedding, step N is layer N - 1, and the last is the head."""

    def __init__(self, entry: cache.Entry, layers: int) -> None:
        self._entry = entry
        self._names = step_names(layers)
        self.reused = 0

    def finish(self, run: LayerwiseRun, work: Sequence[Callable[[], Mapping[str, Array]]]) -> None:
        """Do the `work` of each step that is missing, going on from wherever an earlier build stopped."""
        entry = self._entry
        names = self._names
        streams = [f"stream_into_{name}" for name in names]
        with progress.step("calibrate and quantize", len(names)) as advance:
            done = 0
            while done < len(names) and entry.has(names[done]):
                done += 1
            if 0 < done < len(names):
                if entry.has(streams[done]):
                    run.lent = entry.load(streams[done])
                    run.stream = run.lent.pop("stream")
                else:
                    done = 0
            self.reused = done
            advance(done)
            for number in range(done, len(names)):
                arrays = work[number]()
                if number + 1 < len(names):
                    entry.save(streams[number + 1], {"stream": run.stream, **run.lent})
                elif run.predictions:
                    entry.save(_PREDICTIONS, run.predictions._asdict())
                entry.save(names[number], arrays)
                del arrays
                entry.drop(streams[number])
                advance(1)
        # No later step reads the stream, so its memory is freed.
        run.stream = run.stream[:0].copy()
        run.lent = {}

    def embedding(self) -> dict[str, Array]:
        return self._entry.load(self._names[0])

    def layer(self, index: int) -> dict[str, Array]:
        """The result of a layer, or of the head after the last."""
        return self._entry.load(self._names[index + 1])

    def token_peaks(self) -> dict[str, Array]:
        """Each calibration token's largest magnitude, in every tensor that some step watched."""
        peaks: dict[str, Array] = {}
        for name in self._names:
            peaks |= self._entry.load(name, "token_peaks ")
        return peaks

    def predictions(self) -> Predictions:
        """The float model's likeliest tokens after each of the calibration text's."""
        return Predictions(**self._entry.load(_PREDICTIONS))

    def derived(self, name: str, compute: Callable[[], Mapping[str, float]]) -> dict[str, float]:
        """Figures that follow from all the steps, and are kept beside them."""
        if self._entry.has(name):
            self.reused += 1
        else:
            self._entry.save(name, {key: np.array(figure) for key, figure in compute().items()})
        return {key: float(figure) for key, figure in self._entry.load(name).items()}
