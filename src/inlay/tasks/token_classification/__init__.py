"""Token classification: the entities of a text, judged by how many both models find."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.modalities.text.encoder import STARTS_A_WORD
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE, Head, divergence, is_near_tie, softmax
from inlay.tasklib.prediction.task import TextTask

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained

# An entity is its label, its first word, and the word after its last.
Entity = tuple[str, int, int]


class Entities(Head):
    """A word has the label of its first token, as the models are trained."""

    metric = "entity agreement"
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.002
    doubtful_loss = 0.05
    needs_words = True

    output: str
    labels: tuple[str, ...]

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 3)
        return cls(output=output, labels=model.labels(model.outputs[output][-1]))

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        """Each word's probabilities. Arrays do not say where words start, so there each token is one."""
        is_token = inputs["attention_mask"][0] != 0
        starts_a_word = inputs.get(STARTS_A_WORD, is_token)
        return softmax(outputs[self.output][0][starts_a_word])

    def answer(self, item: Item, reading: Array) -> dict[str, Any]:
        entities = []
        for label, first, after in self._entities(reading):
            start = item.words[first][0]
            end = item.words[after - 1][1]
            score = float(reading[first:after].max(axis=1).mean())
            entities.append({"label": label, "score": score, "text": item.text[start:end], "start": start, "end": end})
        return {"entities": entities}

    def answer_in_windows(self, windows: Sequence[Item], readings: Sequence[Array]) -> dict[str, Any]:
        """Each word is in one window's reading, so an entity may begin in one and end in the next."""
        words: list[tuple[int, int]] = []
        for window in windows:
            words += window.words
        return self.answer(replace(windows[0], words=words), np.concatenate(readings))

    def instructions(self) -> str:
        return f"A word's label is the highest of {json.dumps(self.output)} at its first token. {LABELS_ARE}"

    def compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Outcome]:
        return [self._outcome(mine, theirs) for mine, theirs in zip(ours, expected, strict=True)]

    def _outcome(self, ours: Array, expected: Array) -> Outcome:
        mine = set(self._entities(ours))
        theirs = set(self._entities(expected))
        is_clear = ~is_near_tie(expected, ours.argmax(axis=1))
        ties = 0
        for _, first, after in mine ^ theirs:
            # The words beside an entity decide where it ends.
            if not is_clear[max(first - 1, 0) : after + 1].any():
                ties += 1
        loss = float(np.max(divergence(ours, expected), initial=0))
        # Counted in this way, the measure's value is an F1 score.
        return Outcome(agreed=2 * len(mine & theirs), total=len(mine) + len(theirs), near_ties=ties, loss=loss)

    def _entities(self, reading: Array) -> list[Entity]:
        """Neighbours of one label are one entity, unless a tag of the BIO or BIOES scheme parts them."""
        entities: list[Entity] = []
        is_open = False
        for word, index in enumerate(reading.argmax(axis=1)):
            tag, label = _tag_and_label(self.labels[index])
            if is_open and tag in "IEL" and entities[-1][0] == label:
                _, first, _ = entities[-1]
                entities[-1] = label, first, word + 1
            elif label != "O":
                entities.append((label, word, word + 1))
            is_open = label != "O" and tag in "BI"
        return entities


def _tag_and_label(name: str) -> tuple[str, str]:
    """The parts of a name such as "B-LOC". One with no tag continues an entity, as "I" does."""
    if name[1:2] == "-" and name[0] in "BIESLU":
        return name[0], name[2:]
    return "I", name


class TokenClassification(TextTask):
    name = "token-classification"
    subject = "a token classifier"
    head = Entities
    outputs = ("logits",)

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForTokenClassification") and model.takes_text


TASK = TokenClassification()
