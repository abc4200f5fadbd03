"""A mask for each label, judged by how far the masks overlap with float's."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from PIL import Image

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.load.media.preprocessing import has_channels_last
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE, AnswersInGraph, Head, output_labels
from inlay.tasklib.prediction.masks import encoded
from inlay.tasks.semantic_segmentation.in_graph import labels_on_the_photo

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

_UNSEEN = -1


@dataclass(frozen=True)
class LabelMap:
    """A label for each of the model's pixels, as runs of equal ones, for a tally keeps that of every photo."""

    shape: tuple[int, ...]
    run_labels: Array
    run_lengths: Array
    # These are [labels, height, width], where the model gives scores. They make an enlarged mask's edge smooth.
    scores: Array | None = None

    @classmethod
    def of(cls, labels: Array, scores: Array | None = None) -> LabelMap:
        flat = labels.ravel()
        starts = np.flatnonzero(np.diff(flat, prepend=_UNSEEN))
        return cls(labels.shape, flat[starts], np.diff(starts, append=len(flat)), scores)

    @property
    def labels(self) -> Array:
        return np.repeat(self.run_labels, self.run_lengths).reshape(self.shape)


class Segments(Head, AnswersInGraph):
    metric = "mask agreement"
    good = 0.9
    wrong = 0.6
    allowed_loss = 0.01
    doubtful_loss = 0.1
    labelled_metric = "mIoU"

    output: str
    labels: tuple[str, ...]
    # The output has a label's index for each pixel, and no scores.
    gives_indices: bool
    has_channels_last: bool
    # With one score for each pixel, that of the second label is above this.
    threshold: float | None = None

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits", "out"], 3, 4)
        shape = model.shape(output)
        last_step = model.graph.last_steps[output]
        gives_indices = last_step.gives_integers
        channels = 1
        if len(shape) == 4:
            channels = shape[-1 if has_channels_last(model.graph.input) else 1]

        threshold = None
        if gives_indices:
            labels = model.labels_of_a_file(last_step.choices or len(model.known_labels))
        elif channels > 1:
            labels = model.labels_of_a_file(channels)
        else:
            threshold = 0.5 if last_step.op_type == "Sigmoid" else 0.0
            labels = model.labels(2)
            if len(model.known_labels) < 2:
                labels = ("background", model.known_labels.get(0, "foreground"))
        if not labels:
            raise InputError(f"nothing says which labels {model.name} has.", 'list them as "labels" in a --recipe')
        if gives_indices and channels > 1:
            raise InputError(f'"{output}" of {model.name} has several integers for a pixel.', "add --task tensors")
        return cls(
            output=output,
            labels=labels,
            gives_indices=gives_indices,
            has_channels_last=has_channels_last(model.graph.input),
            threshold=threshold,
        )

    def read(self, inputs: Arrays, outputs: Arrays) -> LabelMap:
        planes = outputs[self.output][0]
        if planes.ndim == 2:
            planes = planes[np.newaxis]
        elif self.has_channels_last:
            planes = np.moveaxis(planes, -1, 0)
        if self.gives_indices:
            return LabelMap.of(planes[0].astype(int).clip(0, len(self.labels) - 1))
        if self.threshold is not None:
            planes = np.concatenate([np.full_like(planes, self.threshold), planes])
        return LabelMap.of(planes.argmax(axis=0), planes)

    def to_keep(self, reading: LabelMap) -> LabelMap:
        return replace(reading, scores=None)

    def answer(self, item: Item, reading: LabelMap) -> dict[str, Any]:
        labels = _on_the_photo(item, reading)
        areas = np.bincount(labels[labels != _UNSEEN], minlength=len(self.labels))
        segments = []
        for index in np.argsort(-areas, kind="stable"):
            if areas[index]:
                share = float(areas[index] / labels.size)
                segments.append({"label": self.labels[index], "share": share, "mask": encoded(labels == index)})
        return {"segments": segments}

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        output = outputs[self.output]
        planes = output
        if output.rank == 4:
            planes = output[0]
            if self.has_channels_last:
                planes = planes.transpose(2, 0, 1)
        if self.gives_indices:
            planes = planes.astype(np.int32).clip(0, len(self.labels) - 1)
        else:
            planes = planes.astype(np.float32)
        if self.threshold is not None:
            planes = planes.pad([1, 0, 0], [0, 0, 0], self.threshold)
        label_map = labels_on_the_photo(item, planes, _UNSEEN, are_indices=self.gives_indices)

        # The unseen pixels are counted in a last place, which their index of -1 names.
        pixels = label_map.reshape(-1)
        counts = host.tensor(np.zeros(len(self.labels) + 1), np.int32)
        counts = counts.op("ScatterElements", pixels, pixels * 0 + 1, reduction="add")
        areas, indices = counts[:-1].top(len(self.labels))
        shares = areas[areas > 0].astype(np.float64) / pixels.size(0).astype(np.float64)
        output_labels(host, self.labels, indices[areas > 0], "segments", "The labels that are found, from the largest.")
        host.output("shares", shares, ["segments"], "The part of the photo that each covers.")
        meaning = f"The index of each pixel's label, or {_UNSEEN} where a crop has kept it from the model."
        host.output("label_map", label_map, ["photo_height", "photo_width"], meaning)

    def instructions(self) -> str:
        output = json.dumps(self.output)
        if self.gives_indices:
            return f"{output} has the index of each pixel's label, over the input with any padding. {LABELS_ARE}"
        choice = "take the label with the highest score"
        if self.threshold is not None:
            choice = f"take the second label where it is above {self.threshold:g}"
        return (
            f"{output} has scores for each place of the input, with any padding. Enlarge it with a bilinear filter, "
            f"and {choice}. {LABELS_ARE}"
        )

    def compare(self, ours: Sequence[LabelMap], expected: Sequence[LabelMap]) -> list[Outcome]:
        """The commonest label is left out, as a bundle that found only the background would agree on most pixels."""
        areas: Counter[int] = Counter()
        for reading in expected:
            areas.update(dict(enumerate(np.bincount(reading.run_labels, reading.run_lengths).tolist())))
        ((background, _),) = areas.most_common(1)

        outcomes = []
        for mine, theirs in zip(ours, expected, strict=True):
            our_labels = mine.labels
            expected_labels = theirs.labels
            is_same = our_labels == expected_labels
            is_counted = (our_labels != background) | (expected_labels != background)
            agreed = int((is_same & is_counted).sum())
            outcomes.append(Outcome(agreed, int(is_counted.sum()), near_ties=0, loss=1 - float(is_same.mean())))
        return outcomes


def _on_the_photo(item: Item, reading: LabelMap) -> Array:
    """The label of each of the photo's pixels. Those that a crop has kept from the model have none."""
    assert item.size is not None
    width, height = item.size
    left, top, right, bottom = item.region
    columns = slice(max(round(left), 0), min(round(right), width))
    rows = slice(max(round(top), 0), min(round(bottom), height))
    seen_size = columns.stop - columns.start, rows.stop - rows.start

    # This is where those pixels lie on the model's own map.
    map_height, map_width = reading.shape
    edges = np.array([columns.start - left, rows.start - top, columns.stop - left, rows.stop - top])
    box = (edges / np.tile([right - left, bottom - top], 2)).clip(0, 1) * np.tile([map_width, map_height], 2)

    def enlarged(plane: Array, resampling: Image.Resampling) -> Array:
        return np.asarray(Image.fromarray(plane).resize(seen_size, resampling, tuple(box)))

    labels = np.full((height, width), _UNSEEN, np.int32)
    if reading.scores is None:
        labels[rows, columns] = enlarged(reading.labels.astype(np.int32), Image.Resampling.NEAREST)
        return labels
    best = np.full(seen_size[::-1], -np.inf, np.float32)
    for label in _contenders(reading.scores):
        scores = enlarged(reading.scores[label].astype(np.float32), Image.Resampling.BILINEAR)
        labels[rows, columns][scores > best] = label
        best = np.maximum(best, scores)
    return labels


def _contenders(scores: Array) -> Array:
    """The labels that are best or second best anywhere. Enlarging the scores of all of them would take far longer."""
    second_best = np.partition(scores, -2, axis=0)[-2]
    return np.flatnonzero((scores >= second_best).any(axis=(1, 2)))
