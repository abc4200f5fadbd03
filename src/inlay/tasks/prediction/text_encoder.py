"""Turn a text, or a pair of them, into the inputs of one of a bundle's graphs."""

import json
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from inlay.errors import InputError
from inlay.graph.tensors import TensorSpec
from inlay.models.encoder_tokenizer import EncoderTokenizer
from inlay.tasks.prediction.head import STARTS_A_WORD, Graphs, Item

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MAX_CHARACTERS = 1_000_000


class TextSettings(BaseModel):
    padding_token: int
    lowercase: bool = False
    prefix: str = ""  # a prompt that goes before every text


class TextEncoder:
    def __init__(
        self, graphs: Graphs, tokenizer: EncoderTokenizer, settings: TextSettings, *, counts: range, finds_words: bool
    ) -> None:
        """An item is as many texts as `counts` has."""
        self._graphs = graphs
        self.lengths = dict(
            sorted(((name, length_of(each)) for name, each in graphs.items()), key=lambda each: each[1])
        )
        self._tokenizer = tokenizer
        self._settings = settings
        self._counts = counts
        self._finds_words = finds_words

    def encode(self, item: object, graph: str | None = None) -> Item:
        """For `graph`, or else for the shortest that fits. A text that is longer than that is cut."""
        first, *rest = texts = self._texts(item)
        prepared = [
            text.lower() if self._settings.lowercase else text for text in (self._settings.prefix + first, *rest)
        ]
        tokens = self._tokenizer.encode(prepared, self.lengths[graph] if graph else max(self.lengths.values()))
        graph = graph or next(name for name, length in self.lengths.items() if length >= len(tokens.ids))
        padding = self.lengths[graph] - len(tokens.ids)
        rows = {
            "input_ids": tokens.ids + [self._settings.padding_token] * padding,
            "attention_mask": [1] * len(tokens.ids) + [0] * padding,
            "token_type_ids": tokens.type_ids + [0] * padding,
        }
        arrays = {spec.name: np.array([rows[spec.name]], spec.dtype) for spec in self._graphs[graph]}
        words = self._tokenizer.words(texts[0], len(tokens.first_text)) if self._finds_words else {}
        if self._finds_words:
            arrays[STARTS_A_WORD] = np.isin(np.arange(self.lengths[graph]) - tokens.first_text.start, list(words))
        facts = {"tokens": len(tokens.ids), "truncated": tokens.is_cut}
        return Item(graph, arrays, facts, text=texts[0], words=list(words.values()))

    def instructions(self) -> str:
        settings = self._settings
        steps = [f"put {json.dumps(settings.prefix)} before it"] * bool(settings.prefix)
        steps += ["make it lower case"] * settings.lowercase
        return (
            f"For a text: {'; '.join([*steps, 'tokenize it with tokenizer.json, special tokens included'])}; take the "
            f"shortest model that holds it; and pad with the token {settings.padding_token}, under a mask of 0."
        )

    def _texts(self, item: object) -> list[str]:
        texts = list(item) if isinstance(item, tuple | list) else [item]
        if len(texts) not in self._counts or not all(isinstance(text, str) for text in texts):
            wanted = " or ".join(("a str", "a pair of them")[count - 1] for count in self._counts)
            wanted = wanted if 1 in self._counts else "a pair of a query and a passage"
            raise InputError(f"the item is {repr(item)[:60]}, and the model takes {wanted}.", "pass one item a call")
        if (longest := max(len(str(text)) for text in texts)) > MAX_CHARACTERS:
            raise InputError(f"a text has {longest:,} characters, and the limit is {MAX_CHARACTERS:,}.", "split it")
        return list(map(str, texts))


def length_of(inputs: Sequence[TensorSpec]) -> int:
    return (inputs[0].shape or (0,))[-1] or 0
