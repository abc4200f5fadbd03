"""Hold Inlay's answer for an item to that of the model's library: to rounding, and by the task's own measure."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from inlay.measures import Outcome
from inlay.tasklib.prediction.head import Head
from inlay.verdicts import Judgement, Verdict

# Two runs of one float model are some hundred times closer than this, as a fraction of a result's size.
_ROUNDING = 2e-3
# The libraries' pipelines give a box from this score up.
_LEAST_GIVEN_SCORE = 0.5
# This share of a photo may lie on edges where a third label wins, which only the library enlarges.
_SEGMENT_EDGES = 0.02
ItemAnswer = dict[str, Any]


@dataclass(frozen=True)
class Answered:
    """One item, with both sides' answers. The keys of the library's say what kind of answer it is."""

    name: str
    # Our answer is made from this reading of the head's.
    reading: Any
    ours: ItemAnswer
    expected: ItemAnswer


def answer_difference(item: Answered) -> str | None:
    """How two answers differ that should be the same to rounding, as part of a sentence."""
    if "scores" in item.expected:
        return _label_difference(item)
    if "embedding" in item.expected:
        return _vector_difference(np.array(item.ours["embedding"]), np.array(item.expected["embedding"]))
    if "boxes" in item.expected:
        return _box_difference(item.ours["boxes"], item.expected["boxes"])
    if "shares" in item.expected:
        common = _common_share(item)
        if common < 1 - _SEGMENT_EDGES:
            return f"the labels cover the same shares of only {common:.1%} of the photo"
        return None
    if "words" in item.expected:
        for difference in _word_differences(item):
            if difference:
                return difference
        return None
    if _is_close(item.ours["score"], item.expected["score"]):
        return None
    return f"the score is {item.ours['score']:.4g}, and the library's {item.expected['score']:.4g}"


def agreement(head: Head, items: Sequence[Answered], *, forgives_ties: bool = False) -> float | None:
    """The value of the task's own measure, or None if there is nothing to agree on."""
    if not items:
        return None
    if "shares" in items[0].expected:
        return min(_common_share(item) for item in items)
    if "words" in items[0].expected:
        outcomes = []
        for item in items:
            differences = _word_differences(item)
            outcomes.append(Outcome(differences.count(None), len(differences), 0, 0.0))
        return head.value(outcomes)
    ours = []
    expected = []
    for item in items:
        our_reading, expected_reading = _readings(item)
        ours.append(our_reading)
        expected.append(expected_reading)
    if isinstance(ours[0], np.ndarray) and ours[0].shape != expected[0].shape:
        return 0.0
    return head.value(head.compare(ours, expected), forgives_ties=forgives_ties)


def reader_fault(head: Head, items: Sequence[Answered], difference: str, advice: str) -> Judgement:
    """A difference is never good, even where these few items have kept their answers."""
    value = agreement(head, items)
    if value is None:
        return Judgement("doubtful", f"{difference} {advice}", "cpu")
    verdict: Verdict = "wrong" if value < head.wrong else "doubtful"
    measured = f"The {head.metric} with the library is {head.spelled(value)} in float, over {len(items)} items."
    return Judgement(verdict, f"{difference} {measured} {advice}", "cpu", head.metric, round(value, 6))


def _readings(item: Answered) -> tuple[Any, Any]:
    """Both answers, in the form that the task's head compares."""
    if "scores" in item.expected:
        return item.reading, np.array(item.expected["scores"])
    if "embedding" in item.expected:
        return np.array(item.ours["embedding"]), np.array(item.expected["embedding"])
    if "boxes" in item.expected:
        return _detections(item.reading, item.ours["boxes"]), _detections(item.reading, item.expected["boxes"])
    return item.ours["score"], item.expected["score"]


def _detections(reading: Any, boxes: Sequence[ItemAnswer]) -> Any:
    """The boxes stay in the photo's pixels, so that the way back from the model's input is compared too."""
    return reading._replace(
        labels=np.array([box["label"] for box in boxes], str),
        scores=np.array([box["score"] for box in boxes]),
        corners=np.array([box["box"] for box in boxes]).reshape(-1, 4),
    )


def _common_share(item: Answered) -> float:
    ours: Counter[str] = Counter()
    for segment in item.ours["segments"]:
        ours[segment["label"]] += segment["share"]
    return float(sum(min(ours[label], share) for label, share in item.expected["shares"].items()))


def _is_close(ours: Any, expected: Any) -> bool:
    error = np.abs(np.subtract(ours, expected)).max()
    size = max(np.abs(expected).max(), 1)
    return bool(error <= _ROUNDING * size)


def _label_difference(item: Answered) -> str | None:
    scores = np.array(item.expected["scores"])
    if len(item.reading) != len(scores):
        return f"there are {len(item.reading)} labels, and the library has {len(scores)}"
    if not _is_close(item.reading, scores):
        index = np.abs(item.reading - scores).argmax()
        return f"label {index} has a score of {item.reading[index]:.4g}, and in the library of {scores[index]:.4g}"
    names = item.expected["labels"]
    if not names:
        return None
    name = names[item.reading.argmax()]
    if item.ours["label"] != name:
        return f"the label is {json.dumps(item.ours['label'])}, and the library's {json.dumps(name)}"
    return None


def _vector_difference(ours: Any, expected: Any) -> str | None:
    if len(ours) != len(expected):
        return f"the vector has {len(ours)} numbers, and the library's {len(expected)}"
    length = np.linalg.norm(expected)
    distance = np.linalg.norm(ours - expected)
    if distance <= _ROUNDING * length:
        return None
    return f"the vector lies {distance:.3g} from the library's, whose length is {length:.3g}"


def _box_difference(ours: Sequence[ItemAnswer], expected: Sequence[ItemAnswer]) -> str | None:
    return _lacking_box(ours, expected, "the library") or _lacking_box(expected, ours, "Inlay")


def _lacking_box(boxes: Sequence[ItemAnswer], others: Sequence[ItemAnswer], other_side: str) -> str | None:
    for box in boxes:
        # Rounding may take a box that is just at the threshold to either side of it.
        if box["score"] > _LEAST_GIVEN_SCORE + _ROUNDING and not any(_is_same_box(box, other) for other in others):
            corners = [round(corner) for corner in box["box"]]
            return f"{other_side} lacks a box of {json.dumps(box['label'])} at {corners}, scored {box['score']:.2f}"
    return None


def _is_same_box(box: ItemAnswer, other: ItemAnswer) -> bool:
    is_alike = box["label"] == other["label"] and _is_close(box["score"], other["score"])
    return is_alike and _is_close(box["box"], other["box"])


def _word_differences(item: Answered) -> list[str | None]:
    """For each word that either side takes for part of an entity: how they differ on it, if they do."""
    differences: list[str | None] = []
    for word in item.expected["words"]:
        start = word["start"]
        tag = word["tag"]
        entity = _entity_at(item.ours["entities"], start)
        if entity is None:
            if tag == "O":
                continue
            where = "no entity"
        else:
            has_the_label = entity["label"] in (tag, tag[2:])
            starts_too_early = tag.startswith("B-") and entity["start"] != start
            if has_the_label and not starts_too_early:
                differences.append(None)
                continue
            where = f"{json.dumps(entity['label'])} from character {entity['start']}"
        differences.append(f"the word at character {start} is in {where}, and the library tags it {json.dumps(tag)}")
    return differences


def _entity_at(entities: Sequence[ItemAnswer], character: int) -> ItemAnswer | None:
    for entity in entities:
        if entity["start"] <= character < entity["end"]:
            return entity
    return None
