"""Each task's measure, on outputs whose right score is known."""

import numpy as np
import pytest

from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.quantize.judge import judge
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.prediction.labels import Labels
from inlay.tasks.image_features import Features
from inlay.tasks.object_detection.queries import Queries
from inlay.tasks.reranking import Ranks
from inlay.tasks.token_classification import Entities

LABELS = Labels(output="y", labels=("a", "b"), activation="softmax")
TAGS = ("O", "B-X", "I-X", "B-Y")


def judged(head, pairs, inputs=None):
    """Each pair is the bundle's outputs for one item, and the float model's."""
    tally = Tally(head)
    for pair in pairs:
        named = (each if isinstance(each, dict) else {"y": each} for each in pair)
        tally.add(
            inputs or {}, *({name: np.array([array], np.float32) for name, array in each.items()} for each in named)
        )
    found = judge([], "cpu", len(pairs), Survey("", {}, None, None, False), "", tally)
    return found.verdict, found.value


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([([4, 0], [4.1, 0])] * 10, ("good", 1)),
        ([([4, 0], [4, 0])] * 9 + [([0, 0.05], [0.05, 0])], ("good", 0.9)),  # a near tie
        ([([4, 0], [4, 0])] * 9 + [([0, 1], [1, 0])], ("doubtful", 0.9)),
        ([([4, 0], [4, 0])] * 5 + [([0, 1], [1, 0])] * 5, ("wrong", 0.5)),
        ([([0.1, 0], [6, 0])] * 10, ("doubtful", 1)),  # right by luck
    ],
)
def test_labels(pairs, expected):
    assert judged(LABELS, pairs) == expected


def test_independent_labels_must_all_agree():
    head = Labels(output="y", labels=("a", "b"), activation="sigmoid")
    assert judged(head, [([5, 2], [5, -2]), ([5, 2], [5, 2])]) == ("wrong", 0.5)


def test_one_far_vector_is_not_hidden_by_the_rest():
    pairs = [([1, 0], [2, 0])] * 99 + [([24, 7], [1, 0])]
    assert judged(Features(output="y"), pairs) == ("doubtful", 0.96)


def test_ranks_count_pairs_of_items():
    head = Ranks(output="y", is_squashed=False)
    assert judged(head, [([1.02], [1]), ([2], [2]), ([3], [3])]) == ("good", 1)
    assert judged(head, [([2], [1]), ([1], [2]), ([3], [3])]) == ("wrong", 0.666667)


def test_entities_agree_only_in_both_label_and_extent():
    def tagged(*tags):
        return 9 * np.eye(len(TAGS))[list(map(TAGS.index, tags))]

    head = Entities(output="y", labels=TAGS)
    inputs = {"attention_mask": np.ones((1, 4))}
    expected = tagged("B-X", "I-X", "O", "B-Y")
    assert judged(head, [(expected, expected)], inputs) == ("good", 1)
    assert judged(head, [(tagged("B-X", "B-X", "O", "B-Y"), expected)], inputs) == ("wrong", 0.4)
    assert judged(head, [(tagged(*"OOOO"), tagged(*"OOOO"))], inputs) == ("unchecked", None)


def test_boxes_are_matched_in_any_order_and_given_in_the_photos_pixels():
    def detected(*queries):
        return {"logits": [9 * np.eye(3)[label] for label, _ in queries], "boxes": [box for _, box in queries]}

    head = Queries(logits="logits", boxes="boxes", labels=("cat", "dog"), has_no_object=True)
    cat, dog, nothing = (0, [0.25, 0.5, 0.2, 0.4]), (1, [0.7, 0.5, 0.2, 0.2]), (2, [0.5] * 4)
    assert judged(head, [(detected(dog, nothing, cat), detected(cat, dog, nothing))]) == ("good", 1)
    assert judged(head, [(detected(cat, (1, [0.75, 0.5, 0.2, 0.2])), detected(cat, dog))]) == ("wrong", 0.5)
    assert judged(head, [(detected(cat, dog), detected(cat, nothing))]) == ("wrong", 0.5)
    assert judged(head, [(detected(nothing), detected(nothing))]) == ("unchecked", None)
    reading = head.read({}, {name: np.array([each]) for name, each in detected(cat, nothing).items()})
    (box,) = head.answer(Item("", {}, region=(100, 0, 300, 100)), reading)["boxes"]
    assert (box["label"], box["box"]) == ("cat", pytest.approx([130, 30, 170, 70]))
