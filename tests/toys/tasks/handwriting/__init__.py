"""A toy task with two models. An encoder turns a handwritten word into embeddings, and a decoder writes on from them.

Its model is a language model's folder with an `alphabet.txt`. The picture of a letter has one pixel of ink.
"""

from typing import Annotated

import numpy as np

from inlay.load.options import DecoderOptions, Flag
from inlay.tasklib.chat.prompts import SpanPrompt
from inlay.tasklib.chat.runner import TextRunner
from inlay.tasklib.generation.spans import EmbeddingSpan
from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.task import Task
from inlay.tasklib.verbs import Predicts

LETTERS = 3
PICTURE = (3, 7, 5)
TOKENS_WRITTEN = 6


class HandwritingOptions(DecoderOptions):
    margin: Annotated[int, Flag(int, "N", "Pixels that the encoder adds to the left of a letter.")] = 0


def ink_of(word, alphabet):
    ink = np.zeros((LETTERS, np.prod(PICTURE)), np.float32)
    for place, letter in enumerate(word):
        ink[place, alphabet.index(letter)] = 1
    return {"ink": ink.reshape(1, LETTERS, *PICTURE)}


def span_of(word, alphabet, encoder):
    return EmbeddingSpan(encoder.run(ink_of(word, alphabet))["rows"][0])


class HandwritingRunner(TextRunner, Predicts):
    def __init__(self, task, bundle, loaded, scope):
        super().__init__(task, bundle, loaded, scope)
        self._eyes = loaded.components["eyes"]
        self._alphabet = bundle.manifest.task.alphabet

    @classmethod
    def components(cls, bundle, *, drafts):
        return ["eyes", *super().components(bundle, drafts=drafts)]

    def prepare_prediction(self, item, options):
        def write_on():
            prompt = SpanPrompt([span_of(item, self._alphabet, self._eyes)])
            answer = self.generate(prompt, {"max_tokens": TOKENS_WRITTEN})
            return {"text": "".join(answer), "tokens": answer.tokens}

        return write_on


class Handwriting(Task):
    name = "handwriting"
    subject = "a reader of handwriting"
    takes = Modality("words")
    usage = "use --input with a word a line"
    options = HandwritingOptions
    runner = HandwritingRunner

    def tools(self):
        from .tools import HandwritingTools

        return HandwritingTools()


TASK = Handwriting()
