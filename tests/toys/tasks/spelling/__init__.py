"""A toy task: tell a word's language from its letters. Its model is a `.spelling` file of JSON, and no ONNX."""

import string

import numpy as np

from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.task import Runner, Task


def letter_counts(word):
    return {"letters": np.array([[word.lower().count(letter) for letter in string.ascii_lowercase]], np.float32)}


class SpellingRunner(Runner):
    def __init__(self, task, component, languages):
        super().__init__(task)
        self._component = component
        self._languages = languages

    def prepare_run(self, inputs, graph):
        counts = letter_counts(inputs["word"])
        return lambda: {"language": np.array(self._languages[self._component.run(counts)["scores"].argmax()])}


class Spelling(Task):
    name = "spelling"
    subject = "a speller"
    takes = Modality("words")
    usage = "use --input with a word a line"

    def tools(self):
        from .tools import SpellingTools

        return SpellingTools()

    def runner(self, bundle, loaded, scope):
        return SpellingRunner(self, loaded.components["speller"], bundle.manifest.task.languages)


TASK = Spelling()
