"""Hold a text model's build to its library, from the characters to the answer. Both must be the same to rounding."""

import functools
import itertools
import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from inlay.backends.loader import Loader
from inlay.component import Component
from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.values import known_sizes, name_of
from inlay.load.models.pretrained import Pretrained
from inlay.load.pytorch.library import Inquiry
from inlay.load.pytorch.questions import LibraryReply
from inlay.load.samples.dataset import spread
from inlay.measures import Arrays, common_prefix_length
from inlay.tasklib.modalities.encoder import Item
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.modalities.text import Text
from inlay.tasklib.modalities.text.encoder import TextEncoder, length_of
from inlay.tasklib.prediction.head import Head
from inlay.tasklib.prediction.library_answers import Answered, agreement, answer_difference, reader_fault
from inlay.tasklib.prediction.library_check import REPORT_IT, LibraryCheck, affordable_count, quantized_file
from inlay.tasklib.program import Program
from inlay.verdicts import Judgement

# So many multiply-adds may be spent on built-in texts, and may buy any of these numbers of them.
_MOST_MULTIPLY_ADDS = 2e10
_BUILT_IN_COUNTS = range(2, 9)
# Tokenizers differ in what they make of case, accents, other scripts, digits, spaces and marks.
_AWKWARD = (
    "Zoë MÜLLER's Café in Paris",
    " 京都 is 12,345.6 km away…  \n😀 ",
    "They don't e-mail (or ﬁle) it!",
)
_SHOWN_TOKENS = 4
_SHOWN_CHARACTERS = 40


class TextComparison(LibraryCheck):
    def __init__(
        self,
        task_name: str,
        model: Pretrained,
        head: Head,
        encoder_of: Callable[[Program], TextEncoder],
        modality: Text,
    ) -> None:
        super().__init__(task_name, model, head)
        self._encoder_of = encoder_of
        self._modality = modality

    @property
    def advice_on_answers(self) -> str:
        if self.model.onnx and not self.weights_beside_onnx:
            return (
                "A bundle pads each text, so an ONNX file that lets padding count does that: export it again. "
                "If it does not, please report this."
            )
        return super().advice_on_answers

    def inquiry(self, program: Program) -> Inquiry:
        shortest = min(program.components, key=lambda component: length_of(component.inputs))
        built_in = self._modality.reader().built_in("verification").sources
        texts = spread(built_in, affordable_count(shortest, _MOST_MULTIPLY_ADDS, _BUILT_IN_COUNTS))
        if 1 in self._modality.texts_per_item:
            texts += [(text,) for text in _AWKWARD]
        if 2 in self._modality.texts_per_item:
            texts += itertools.pairwise(_AWKWARD)

        # A word is a token at least, so this shows where and at which end each side cuts. A tagger cuts nothing.
        most_tokens = _most_tokens(program)
        if not self.head.needs_words:
            words = []
            for source in built_in:
                words += source[-1].split()
            long_text = " ".join(itertools.islice(itertools.cycle(words), most_tokens + 1))
            texts.append((*built_in[0][:-1], long_text))
        return self.inquiry_of(program, "text_answers", {"texts": texts, "most_tokens": most_tokens}, {}, [])

    def findings(self, program: Program, reply: LibraryReply, loader: Loader) -> list[Judgement]:
        encoder = self._encoder_of(program)
        components = {component.name: component for component in program.components}
        open_float = functools.cache(lambda graph: components[graph].open_reference())
        open_unpadded = functools.cache(lambda graph: _open_unpadded(components[graph]))
        token_differences = []
        answered = []
        unpadded = []
        errors = []
        for found in reply.values["items"]:
            if "error" in found:
                errors.append(found["error"])
                continue
            if _reads_past_the_library(program, found):
                continue
            name = _name(found)
            fits = len(found["input_ids"]) <= _most_tokens(program)
            try:
                item, *later_windows = encoder.windows(found["texts"], ItemOptions(prompt_name=found["prompt_name"]))
            except InputError as error:
                if fits:  # Where the library reads more than the bundle holds, to refuse is right.
                    token_differences.append(f"Inlay refuses {name}: {error.cause.rstrip('.')}")
                continue
            if later_windows:  # A tagger reads on where its library stops.
                continue
            if not fits:
                counts = f"at {item.facts['tokens']} tokens, and the library reads {len(found['input_ids'])}"
                token_differences.append(f"Inlay cuts {name} {counts}")
                continue
            if how := _token_difference(item, found):
                token_differences.append(f"for {name}, {how}")
            answered.append(self._answered(item, open_float(item.graph), found))
            if run_unpadded := open_unpadded(item.graph):
                unpadded.append(self._answered(item, run_unpadded, found))

        if token_differences:
            difference = f"The tokens differ from those of {self.library}: {token_differences[0]}."
            advice = f"{REPORT_IT} Until then, it may help to save the model again with its library."
            return [reader_fault(self.head, answered, difference, advice)]
        # A quantized file rounds a padded text differently, which is a fault only if the answers are then wrong.
        held_to_rounding = answered
        if unpadded and not self._are_wrong(answered):
            held_to_rounding = unpadded
        for text in held_to_rounding:
            if how := answer_difference(text):
                difference = f"The tokens are those of {self.library}, but the answer differs: for {text.name}, {how}."
                return [reader_fault(self.head, answered, difference, self.advice_on_answers)]
        compared = None
        if answered:
            compared = f"In float, the tokens and answers are those of {self.library}, for {len(answered)} items."
        return [self.outcome(compared, errors)]

    def _answered(self, item: Item, run: Callable[[Arrays], Arrays], found: dict[str, Any]) -> Answered:
        reading = self.head.read(item.arrays, run(item.arrays))
        return Answered(_name(found), reading, self.head.answer(item, reading), found["answer"])

    def _are_wrong(self, answered: Sequence[Answered]) -> bool:
        value = agreement(self.head, answered, forgives_ties=True)
        return value is not None and value < self.head.wrong


def _open_unpadded(component: Component) -> Callable[[Arrays], Arrays] | None:
    """What runs a quantized file on just what the library gives it: the text's own tokens, and zeros if it must."""
    file = quantized_file(component)
    if file is None:
        return None
    run_file = file.open()
    sizes = {name_of(value): known_sizes(value) for value in file.model.graph.inputs}

    def run(arrays: Arrays) -> Arrays:
        mask = arrays["attention_mask"]
        tokens = int(np.count_nonzero(mask))
        feeds = dict(component.fixed)
        for name in sizes.keys() & arrays.keys():
            _, fixed_length = sizes[name] or (None, None)
            feeds[name] = _padded(arrays[name][:, :tokens], fixed_length or tokens)
        outputs = run_file(feeds)
        for name, output in outputs.items():
            if output.ndim == 3 and output.shape[1] == tokens:  # It has a row for each token.
                outputs[name] = _padded(output, mask.shape[1])
        return outputs

    return run


def _padded(array: Array, length: int) -> Array:
    widths = [(0, 0)] * array.ndim
    widths[1] = (0, length - array.shape[1])
    return np.pad(array, widths)


def _most_tokens(program: Program) -> int:
    return max(length_of(component.inputs) for component in program.components)


def _reads_past_the_library(program: Program, found: dict[str, Any]) -> bool:
    """With --context-length, a bundle may read more of a text than the library, which has cut this one."""
    limit: int = program.settings["text"]["library_limit"]
    return len(found["input_ids"]) == limit < _most_tokens(program)


def _name(found: dict[str, Any]) -> str:
    quoted = []
    for text in found["texts"]:
        shortened = textwrap.shorten(text, _SHOWN_CHARACTERS, placeholder="...")
        quoted.append(json.dumps(shortened, ensure_ascii=False))
    name = " and ".join(quoted)
    if found["prompt_name"]:
        name += f" with the prompt {json.dumps(found['prompt_name'])}"
    return name


def _token_difference(item: Item, found: dict[str, Any]) -> str | None:
    is_real = item.arrays["attention_mask"][0] != 0
    for name, what in (("input_ids", "ids"), ("token_type_ids", "types")):
        if name not in item.arrays:
            continue
        ours = item.arrays[name][0][is_real].tolist()
        expected = found.get(name, [0] * len(ours))  # A model that is given no types takes them all for 0.
        if ours != expected:
            place = common_prefix_length(ours, expected)
            shown = slice(place, place + _SHOWN_TOKENS)
            return f"the {what} from token {place} are {ours[shown]}, and the library's {expected[shown]}"
    return None
