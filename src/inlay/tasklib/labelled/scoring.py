"""`verify --labels`: score the bundle and its float model against the user's labels, as `verify` runs them."""

from pathlib import Path

from inlay.load.samples.dataset import Sample
from inlay.measures import finite
from inlay.task_results import LabelledScore
from inlay.tasklib.labelled.metrics import METRICS
from inlay.tasklib.labelled.reading import read_truth
from inlay.tasklib.modalities.encoder import ItemEncoder
from inlay.tasklib.modalities.reader import Items
from inlay.tasklib.prediction.head import Head


class LabelScorer:
    """It must see the outputs for each of the `photos`, in their order."""

    def __init__(self, labels: Path, photos: Items[Path], encoder: ItemEncoder, head: Head) -> None:
        assert head.labelled_metric is not None
        files = {photos.name_of(source): source for source in photos.sources}
        truth = read_truth(labels, files, head)
        self.notes = truth.notes
        self._metric = head.labelled_metric
        self._labelled = truth.photos
        self._waiting = iter(files.items())
        self._encoder = encoder
        self._head = head.for_labels()
        self._ours = METRICS[self._metric](truth, head.label_names)
        self._in_float = METRICS[self._metric](truth, head.label_names)

    def add(self, ours: Sample, expected: Sample) -> None:
        name, file = next(self._waiting)
        if name not in self._labelled:
            return
        item = self._encoder.encode(file)
        assert item.size is not None
        for metric, outputs in ((self._ours, ours), (self._in_float, expected)):
            reading = self._head.read(item.arrays, finite(outputs))
            metric.add(name, item.size, self._head.answer(item, reading))

    def score(self) -> LabelledScore:
        values = [self._ours.value(), self._in_float.value()]
        ours, in_float = [None if value is None else round(value, 6) for value in values]
        return LabelledScore(self._metric, ours, in_float, len(self._labelled))
