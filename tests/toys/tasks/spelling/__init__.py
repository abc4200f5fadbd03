"""A toy task: tell a word's language from its letters. Its model is a `.spelling` file of JSON, and no ONNX."""

import string

import numpy as np

from inlay.tasklib.modalities.modality import Modality
from inlay.tasklib.task import Runner, Task
from inlay.tasklib.verbs import RunsArrays


def letter_counts(word):
    return {"letters": np.array([[word.lower().count(letter) for letter in string.ascii_lowercase]], np.float32)}


class SpellingRunner(Runner, RunsArrays):
    def __init__(self, task, bundle, loaded, scope):
        self._component = loaded.components["speller"]
        self._languages = bundle.manifest.task.languages

    def prepare_run(self, inputs, graph):
        counts = letter_counts(inputs["word"])
        return lambda: {"language": np.array(self._languages[self._component.run(counts)["scores"].argmax()])}


class Spelling(Task):
    name = "spelling"
    subject = "a speller"
    takes = Modality("words")
    usage = "use --input with a word a line"
    runner = SpellingRunner

    def tools(self):
        from .tools import SpellingTools

        return SpellingTools()


TASK = Spelling()
