"""Turn a text, or a pair of them, into the inputs of one of a bundle's graphs."""

from __future__ import annotations

import bisect
import copy
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np
from pydantic import BaseModel

from inlay.errors import InputError
from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.models.tokenizer.encoder import CharacterRange, EncoderTokenizer, Tokens
from inlay.tasklib.modalities.encoder import EncodesInGraph, InputsByGraph, Item, ItemEncoder, ItemInGraph
from inlay.tasklib.modalities.options import ItemOptions
from inlay.tasklib.modalities.text.in_graph import PROMPT_TOKENS, TOKEN_IDS, TYPE_IDS, WORD_IDS, TokenInputs

if TYPE_CHECKING:
    from inlay.graph.expressions import HostGraph

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
MAX_CHARACTERS = 1_000_000
# These two masks are among a text's arrays for the task to read, and no graph takes them. The second is there only
# where some of the tokens under the attention mask are not pooled.
STARTS_A_WORD = "#starts a word"
IS_POOLED = "#is pooled"


class TextSettings(BaseModel):
    padding_token: int
    # Only bundles of earlier releases set this. The others have that step in their tokenizer.
    lowercase: bool = False
    # This prompt goes before a text, unless another is named.
    prefix: str = ""
    prompts: dict[str, str] = {}
    pools_prompt: bool = True
    cuts_from_the_left: bool = False
    gives_type_ids: bool = True
    vocab_size: int | None = None
    # The model's library reads at most so many tokens. A bundle that does not know cuts any text that is too long.
    library_limit: int | None = None


class TextTooLongError(InputError):
    """The model's library would read more of the text than the bundle can."""


class TextEncoder(ItemEncoder, EncodesInGraph):
    def __init__(
        self,
        graphs: InputsByGraph,
        tokenizer: EncoderTokenizer,
        settings: TextSettings,
        *,
        texts_per_item: range,
        finds_words: bool,
    ) -> None:
        self._graphs = graphs
        self.lengths: dict[str, int] = {}
        for name in sorted(graphs, key=lambda name: length_of(graphs[name])):
            self.lengths[name] = length_of(graphs[name])
        self._longest = max(self.lengths.values())
        self._tokenizer = tokenizer
        self._settings = settings
        self._texts_per_item = texts_per_item
        self._finds_words = finds_words

    @property
    def prompts(self) -> dict[str, str]:
        return dict(self._settings.prompts)

    def with_prompt(self, name: str) -> Self:
        prompts = self._settings.prompts
        if not prompts:
            raise InputError(
                f'the bundle has no prompts, so none is named "{name}".',
                "leave out the prompt's name, or build the bundle again if its model has prompts",
            )
        if not isinstance(name, str) or name not in prompts:
            raise InputError(f'the model has no prompt named "{name}".', f"choose from {', '.join(prompts)}")
        prompted = copy.copy(self)
        prompted._settings = self._settings.model_copy(update={"prefix": prompts[name]})
        return prompted

    def with_every_prompt(self) -> list[Self]:
        """An encoder for each different thing that may go before a text."""
        encoders = {self._settings.prefix: self}
        for name, prompt in self._settings.prompts.items():
            encoders.setdefault(prompt, self.with_prompt(name))
        return list(encoders.values())

    def encode(self, item: object, graph: str | None = None) -> Item:
        """The item for `graph`, or else for the shortest that fits. A text that is longer than that is cut."""
        texts = self._texts(item)
        return self._cut(texts[0], self._bare(texts), graph)

    def windows(self, item: object, options: ItemOptions) -> list[Item]:
        """What answers a user's item, with no more of it lost than the library loses, or than the user allows.

        That is one window, but for a long text whose words each get an answer.
        """
        if options.prompt_name is not None:
            return self.with_prompt(options.prompt_name).windows(item, replace(options, prompt_name=None))
        texts = self._texts(item)
        parts = self._bare(texts)
        count = self._count(parts)
        limit = self._settings.library_limit
        if count > self._longest and limit is not None and options.truncation is None:
            if self._finds_words:
                return self._overlapping(texts[0], parts[0])
            if limit > self._longest:
                readable = "all" if count <= limit else f"{limit:,}"
                raise TextTooLongError(
                    f'the text that starts "{texts[-1][:30]}" has {count:,} tokens. The bundle reads {self._longest:,} '
                    f"of them, and the model can read {readable}.",
                    f"build it with --context-length {min(count, limit)} or more, or have the text cut, with "
                    '--truncate or truncation="auto"',
                )
        return [self._cut(texts[0], parts, None)]

    def count(self, item: object) -> int:
        """The item's tokens before any is cut, with the prompt's and the special ones."""
        return self._count(self._bare(self._texts(item)))

    def count_bare(self, text: str) -> int:
        return len(self._tokenizer.bare(text))

    def graph_for(self, tokens: int) -> str:
        """The shortest graph that holds so many tokens, or else the longest."""
        for name, length in self.lengths.items():
            if length >= tokens:
                return name
        return max(self.lengths, key=lambda name: self.lengths[name])

    def instructions(self) -> str:
        settings = self._settings
        steps = self._steps_to_tokens()
        steps.append("take the shortest model that holds it")
        steps.append(f"and pad with the token {settings.padding_token}, under a mask of 0")
        sentences = [f"For a text: {'; '.join(steps)}."]
        if any(settings.prompts.values()):
            sentences.append(f"The prompts that may go before a text are {json.dumps(settings.prompts)}.")
        if not settings.pools_prompt:
            sentences.append("A prompt's tokens, and any before them, are left out of the pooling.")
        if settings.cuts_from_the_left:
            sentences.append("A text that is too long loses its start.")
        if not settings.gives_type_ids:
            sentences.append("Every token's type is 0.")
        return " ".join(sentences)

    @property
    def graphs_by_capacity(self) -> list[str]:
        return list(reversed(self.lengths))

    def encode_in(self, host: HostGraph, graph: str) -> ItemInGraph:
        padding = self._settings.padding_token
        # The tokenizer.json of an earlier release may pad every text. Where a special token ends a text, that shows.
        framed = self._tokenizer.framed([[padding]], self._longest)
        tokens = TokenInputs(host, self.lengths[graph], sure_padding=None if framed.ids[-1] == padding else padding)
        ids = tokens.ids(padding, self._settings.vocab_size)
        # Zeros must not be a constant, which a compiled stage would not take for an input.
        rows = {"input_ids": ids, "attention_mask": tokens.is_token, "token_type_ids": ids * 0}
        if self._takes_types(graph):
            rows["token_type_ids"] = tokens.type_ids()
        arrays = {spec.name: rows[spec.name].astype(spec.dtype)[None] for spec in self._graphs[graph]}
        if self._finds_words:
            arrays[WORD_IDS] = tokens.word_ids()
        if self._prompt_lengths():
            arrays[IS_POOLED] = tokens.is_past_the_prompt()
        return ItemInGraph(arrays)

    def held_and_encoded(self, item: object, graph: str) -> tuple[dict[str, Array], Item]:
        texts = self._texts(item)
        parts = self._bare(texts)
        encoded = self._cut(texts[0], parts, graph)
        tokens = self._tokenizer.framed(parts, self.lengths[graph], from_the_left=self._settings.cuts_from_the_left)
        held = {TOKEN_IDS: np.array([tokens.ids], np.int64)}
        if self._takes_types(graph):
            held[TYPE_IDS] = np.array([tokens.type_ids], np.int64)
        if self._finds_words:
            numbers = encoded.arrays[STARTS_A_WORD].cumsum() - 1
            held[WORD_IDS] = np.full_like(held[TOKEN_IDS], -1)
            held[WORD_IDS][0, tokens.first_text] = numbers[tokens.first_text]
        if prompt_lengths := self._prompt_lengths():
            held[PROMPT_TOKENS] = np.array([prompt_lengths.get(self._settings.prefix, 0)], np.int64)
        return held, encoded

    def task_instructions(self) -> list[str]:
        settings = self._settings
        steps = self._steps_to_tokens()
        if 1 not in self._texts_per_item:
            steps[-1] += ", with the query and the passage as a pair"
        sentences = [f"For a text: {'; '.join(steps)}."]
        if self._finds_words:
            sentences.append(
                "White space parts words, and a mark of punctuation, a symbol or a Chinese character is one by itself. "
                "A text with too many tokens fails the run, so give it in windows that overlap."
            )
        else:
            lost = "start" if settings.cuts_from_the_left else "end"
            sentences.append(f"A text with too many tokens fails the run, so have the tokenizer cut off its {lost}.")
        if any(settings.prompts.values()):
            sentences.append(f"The prompts that may go before a text are {json.dumps(settings.prompts)}.")
        if prompt_lengths := self._prompt_lengths():
            sentences.append(f"The prompts have so many tokens: {json.dumps(prompt_lengths)}.")
        return [" ".join(sentences)]

    def _steps_to_tokens(self) -> list[str]:
        steps = []
        if self._settings.prefix:
            steps.append(f"put {json.dumps(self._settings.prefix)} before it")
        if self._settings.lowercase:
            steps.append("make it lower case")
        return [*steps, "tokenize it with tokenizer.json, special tokens included"]

    def _takes_types(self, graph: str) -> bool:
        """Whether the graph is ever given a type other than 0."""
        has_the_input = any(spec.name == "token_type_ids" for spec in self._graphs[graph])
        parts = [[0]] * max(self._texts_per_item)
        has_types = any(self._tokenizer.framed(parts, self._longest).type_ids)
        return has_the_input and has_types and self._settings.gives_type_ids

    def _prompt_lengths(self) -> dict[str, int]:
        """The tokens of each prompt that is left out of the pooling."""
        lengths = {}
        for encoder in self.with_every_prompt():
            if encoder._settings.prefix and not self._settings.pools_prompt:
                lengths[encoder._settings.prefix] = encoder._prompt_length()
        return lengths

    def _texts(self, item: object) -> list[str]:
        given = list(item) if isinstance(item, tuple | list) else [item]
        if len(given) not in self._texts_per_item or not all(isinstance(text, str) for text in given):
            raise InputError(
                f"the item is {repr(item)[:60]}, and the model takes {self._wanted()}.", "pass one item a call"
            )
        texts = [str(text) for text in given]
        longest = max(len(text) for text in texts)
        if longest > MAX_CHARACTERS:
            raise InputError(f"a text has {longest:,} characters, and the limit is {MAX_CHARACTERS:,}.", "split it")
        return texts

    def _wanted(self) -> str:
        if 1 not in self._texts_per_item:
            return "a pair of a query and a passage"
        if 2 in self._texts_per_item:
            return "a str or a pair of them"
        return "a str"

    def _bare(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, with the prompt before the first, and with no special tokens."""
        parts = []
        for text in (self._settings.prefix + texts[0], *texts[1:]):
            if self._settings.lowercase:
                text = text.lower()
            parts.append(self._tokenizer.bare(text))
        return parts

    def _count(self, parts: Sequence[list[int]]) -> int:
        return sum(len(part) for part in parts) + self._tokenizer.special_count(len(parts))

    def _cut(self, text: str, parts: Sequence[list[int]], graph: str | None) -> Item:
        graph = graph or self.graph_for(self._count(parts))
        from_the_left = self._settings.cuts_from_the_left
        tokens = self._tokenizer.framed(parts, self.lengths[graph], from_the_left=from_the_left)
        words = {}
        if self._finds_words:
            lost = 0
            if from_the_left:
                lost = len(parts[0]) - len(tokens.first_text)
            for place, span in self._tokenizer.words(text, lost + len(tokens.first_text)).items():
                if place >= lost:
                    words[place - lost] = span
        return self._item(graph, tokens, text, words)

    def _overlapping(self, text: str, bare: list[int]) -> list[Item]:
        """Windows that overlap by half. Each word belongs to the one in whose middle it lies nearest."""
        graph = self.graph_for(len(bare) + self._longest)
        room = self._longest - self._tokenizer.special_count(1)
        last_start = len(bare) - room
        starts = [*range(0, last_start, max(room // 2, 1)), last_start]
        # A seam lies in the middle of what two windows have in common.
        seams = [(start + room + following) // 2 for start, following in itertools.pairwise(starts)]
        words_by_window: list[dict[int, CharacterRange]] = [{} for _ in starts]
        for place, span in self._tokenizer.words(text, len(bare)).items():
            window = bisect.bisect_right(seams, place)
            words_by_window[window][place - starts[window]] = span

        facts = {"tokens": self._count([bare]), "truncated": False}
        windows = []
        for start, words in zip(starts, words_by_window, strict=True):
            tokens = self._tokenizer.framed([bare[start : start + room]], self._longest)
            windows.append(replace(self._item(graph, tokens, text, words), facts=facts))
        return windows

    def _item(self, graph: str, tokens: Tokens, text: str, words: Mapping[int, CharacterRange]) -> Item:
        """The `words` are by the place of their first token among those of the text."""
        settings = self._settings
        highest = max(tokens.ids, default=0)
        if settings.vocab_size and highest >= settings.vocab_size:
            token = self._tokenizer.token_text(highest)
            raise InputError(
                f'the text has the token "{token}", and the model has no embedding for it.', "leave it out"
            )
        length = self.lengths[graph]
        padding = length - len(tokens.ids)
        if settings.gives_type_ids:
            type_ids = tokens.type_ids + [0] * padding
        else:
            type_ids = [0] * length
        rows = {
            "input_ids": tokens.ids + [settings.padding_token] * padding,
            "attention_mask": [1] * len(tokens.ids) + [0] * padding,
            "token_type_ids": type_ids,
        }
        arrays = {spec.name: np.array([rows[spec.name]], spec.dtype) for spec in self._graphs[graph]}
        positions = np.arange(length)
        if self._finds_words:
            arrays[STARTS_A_WORD] = np.isin(positions - tokens.first_text.start, list(words))
        if settings.prefix and not settings.pools_prompt:
            arrays[IS_POOLED] = (positions >= self._prompt_length()) & (positions < len(tokens.ids))
        facts = {"tokens": len(tokens.ids), "truncated": tokens.is_cut}
        return Item(graph, arrays, facts, text=text, words=list(words.values()))

    def _prompt_length(self) -> int:
        """As sentence-transformers counts it: the prompt's tokens as a text, less a special one at their end."""
        ids = self._tokenizer.encode([self._settings.prefix], self._longest).ids
        if ids and self._tokenizer.is_special(ids[-1]):
            return len(ids) - 1
        return len(ids)


def length_of(inputs: Sequence[TensorSpec]) -> int:
    """How many tokens a graph with these inputs takes."""
    shape = inputs[0].shape
    if not shape:
        return 0
    return shape[-1] or 0
