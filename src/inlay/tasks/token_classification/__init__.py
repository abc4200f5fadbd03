"""Token classification: the entities of a text, judged by how many both models find."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from inlay.graph.arrays import Array
from inlay.measures import Arrays, Outcome
from inlay.tasklib.modalities.encoder import Item, ItemInGraph
from inlay.tasklib.modalities.text.encoder import STARTS_A_WORD
from inlay.tasklib.modalities.text.in_graph import WORD_IDS
from inlay.tasklib.prediction.described import Described
from inlay.tasklib.prediction.head import LABELS_ARE, AnswersInGraph, Head, divergence, is_near_tie, softmax
from inlay.tasklib.prediction.task import TextTask

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph
    from inlay.load.models.pretrained import Pretrained

# An entity is its label, its first word, and the word after its last.
Entity = tuple[str, int, int]


class Entities(Head, AnswersInGraph):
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

    def answer_in(self, host: HostGraph, item: ItemInGraph, outputs: Mapping[str, Expr]) -> None:
        words = item.arrays[WORD_IDS]
        first_tokens = ((words >= 0) & ~words.equals(words.pad([1], [-1], -1))).nonzero()
        last_tokens = ((words >= 0) & ~words.equals(words.pad([-1], [1], -1))).nonzero()
        probabilities = outputs[self.output][0].astype(np.float64).op("Softmax")
        indices = probabilities.argmax(1)[first_tokens]
        names = [_tag_and_label(name)[1] for name in self.labels]
        first, last = self._entities_in(host, indices)

        totals = probabilities.max(1)[first_tokens].pad([1], [0]).cumsum()
        scores = (totals[last + 1] - totals[first]) / (last + 1 - first).astype(np.float64)
        spans = host.stack([first_tokens[first], last_tokens[last] + 1], 1)
        host.output("labels", host.strings(names)[indices[first]], ["entities"], "Each entity's label, in order.")
        host.output("scores", scores, ["entities"], "Their scores.")
        meaning = "The place of each one's first token, and of that after its last. The tokenizer has their offsets."
        host.output("spans", spans, ["entities", 2], meaning)

    def _entities_in(self, host: HostGraph, indices: Expr) -> tuple[Expr, Expr]:
        """`_entities` for the index of each word's label: their first words, and their last."""
        tags, names = zip(*map(_tag_and_label, self.labels), strict=True)
        kinds = host.tensor([names.index(name) for name in names], np.int64)[indices]
        is_entity = host.tensor([name != "O" for name in names], bool)[indices]
        leaves_open = host.tensor([tag in "BI" for tag in tags], bool)[indices] & is_entity
        may_continue = host.tensor([tag in "IEL" for tag in tags], bool)[indices]
        open_kinds = host.concat([host.sizes(-1), kinds.where(leaves_open, -1)])[:-1]
        continues = may_continue & kinds.equals(open_kinds)
        is_continued = host.concat([continues, continues.like([False])])[1:]
        return (is_entity & ~continues).nonzero(), (is_entity & ~is_continued).nonzero()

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
