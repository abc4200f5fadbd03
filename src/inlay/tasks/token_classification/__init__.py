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
from inlay.tasklib.prediction.head import LABELS_ARE, Described, Head, divergence, is_near_tie, softmax
from inlay.tasklib.prediction.task import TextTask

if TYPE_CHECKING:
    from inlay.load.models.pretrained import Pretrained

Entity = tuple[str, int, int]  # its label, its first word, and the word after its last


class Entities(Head):
    """A word has the label of its first token, as the models are trained."""

    metric = "entity agreement"
    good = 0.98
    wrong = 0.8
    allowed_loss = 0.002
    needs_words = True

    output: str
    labels: tuple[str, ...]

    @classmethod
    def of(cls, model: Described) -> Self:
        output = model.output(["logits"], 3)
        return cls(output=output, labels=model.labels(model.outputs[output][-1]))

    def read(self, inputs: Arrays, outputs: Arrays) -> Array:
        """Each word's probabilities. Arrays do not say where words start, so there each token is one."""
        return softmax(outputs[self.output][0][inputs.get(STARTS_A_WORD, inputs["attention_mask"][0] != 0)])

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
        words = [word for window in windows for word in window.words]
        return self.answer(replace(windows[0], words=words), np.concatenate(readings))

    def instructions(self) -> str:
        return f"A word's label is the highest of {json.dumps(self.output)} at its first token. {LABELS_ARE}"

    def compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Outcome]:
        return list(map(self._outcome, ours, expected))

    def _outcome(self, ours: Array, expected: Array) -> Outcome:
        mine, theirs = (set(self._entities(each)) for each in (ours, expected))
        is_clear = ~is_near_tie(expected, ours.argmax(axis=1))
        # The words beside an entity decide where it ends.
        ties = sum(not is_clear[max(first - 1, 0) : after + 1].any() for _, first, after in mine ^ theirs)
        loss = float(np.max(divergence(ours, expected), initial=0))
        return Outcome(2 * len(mine & theirs), len(mine) + len(theirs), ties, loss)  # so the value is an F1 score

    def _entities(self, reading: Array) -> list[Entity]:
        """Neighbours of one label are one entity, unless a tag of the BIO or BIOES scheme parts them."""
        entities: list[Entity] = []
        is_open = False
        for word, index in enumerate(reading.argmax(axis=1)):
            name = self.labels[index]
            tag, label = (name[0], name[2:]) if name[1:2] == "-" and name[0] in "BIESLU" else ("I", name)
            if is_open and tag in "IEL" and entities[-1][0] == label:
                entities[-1] = label, entities[-1][1], word + 1
            elif label != "O":
                entities.append((label, word, word + 1))
            is_open = label != "O" and tag in "BI"
        return entities


class TokenClassification(TextTask):
    name = "token-classification"
    subject = "a token classifier"
    head = Entities
    outputs = ("logits",)

    def suits(self, model: Pretrained) -> bool:
        return model.architecture.endswith("ForTokenClassification") and model.takes_text


TASK = TokenClassification()
