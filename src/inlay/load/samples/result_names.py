"""Tell the expected results that people save beside their samples from samples that only have a name like theirs."""

import re
from collections.abc import Iterable, Sequence

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.load.samples.arrays import MisfitError, StoredArray

# Nobody calls a sample by one of these alone.
_RESULT_WORDS = {"output", "outputs", "label", "labels", "result", "results", "expected"}
# A sample may have one of these for its name, as a class of photos may.
_AMBIGUOUS_WORDS = {"out", "outs", "target", "targets", "golden", "goldens", "y"}
_ALL_RESULT_WORDS = _RESULT_WORDS | _AMBIGUOUS_WORDS
_SAMPLE_WORDS = {"input", "inputs", "in", "x", "sample", "samples", "data", "image", "images", "img"}


class ResultNames:
    """Judges a name among all those of its folder or archive."""

    def __init__(self, names: Iterable[str], inputs: Sequence[TensorSpec]) -> None:
        self._inputs = inputs
        self._role_words = _ALL_RESULT_WORDS | _SAMPLE_WORDS
        for spec in inputs:
            self._role_words.update(_words_without_numbers(spec.name))
        self._sample_subjects = set()
        for name in names:
            if not _has_a_result_word(name):
                self._sample_subjects.add(self._subject(name))

    def is_result(self, name: str, arrays: Sequence[StoredArray]) -> bool:
        """Whether the file or array of this name, which holds `arrays`, is no sample.

        One word never decides that: "golden_retriever_1" is a sample, and "golden_1" beside "input_1" is not.
        """
        if not _has_a_result_word(name):
            return False
        if self._subject(name) in self._sample_subjects:
            return True
        is_ambiguous = False
        for part in name.split("/"):
            words = set(_words_without_numbers(part))
            if words and words <= _ALL_RESULT_WORDS:
                if words & _RESULT_WORDS:
                    return True
                is_ambiguous = True
        if not any(self._has_the_shape_of_an_input(array) for array in arrays):
            return True
        if (is_ambiguous or _ends_as_an_output(name)) and self._sample_subjects:
            raise InputError(
                f'"{name}" of {arrays[0].path} fits an input, and its name leaves open whether it is a sample or an '
                "expected result.",
                "give it another name if it is a sample, and else keep it elsewhere",
            )
        return False

    def _subject(self, name: str) -> tuple[str, ...]:
        """What a sample and its result have in common: ("cat", "7") for "cat_7", "in/cat_7" and "cat_7_output"."""
        return tuple(word for word in _words(name) if word not in self._role_words)

    def _has_the_shape_of_an_input(self, array: StoredArray) -> bool:
        for spec in self._inputs:
            try:
                array.count_by_shape(spec)
            except MisfitError:
                continue
            return True
        return False


def _has_a_result_word(name: str) -> bool:
    return not _ALL_RESULT_WORDS.isdisjoint(_words(name))


def _ends_as_an_output(name: str) -> bool:
    return _words_without_numbers(name)[-1] in ("output", "outputs")


def _words(name: str) -> list[str]:
    """The runs of letters and the runs of digits, in lower case."""
    return re.findall(r"\d+|[^\W\d_]+", name.lower())


def _words_without_numbers(name: str) -> list[str]:
    return [word for word in _words(name) if not word.isdecimal()]
