"""Texts from the user's file or from the built-in passages, and the batch of them that each length of graph gets."""

import re
import tomllib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from inlay.errors import InputError, explain_os_errors
from inlay.load.media.photo_files import is_image
from inlay.load.samples.text_items import Texts, read_texts
from inlay.tasklib.modalities.reader import ItemReader, Items, Purpose, check_item_count
from inlay.tasklib.modalities.text.encoder import MAX_CHARACTERS, TextEncoder

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")


class TextItems(Items[Texts]):
    def name_of(self, source: Texts) -> str:
        return "\t".join(source)


class TextReader(ItemReader[Texts, TextEncoder]):
    takes_text_option = True

    def __init__(self, texts_per_item: range) -> None:
        self._texts_per_item = texts_per_item

    def read(self, path: Path) -> TextItems:
        path = path.expanduser()
        with explain_os_errors(path):
            if path.is_dir() or (path.is_file() and is_image(path)):
                raise InputError(
                    f"{path} is not a text file, and the model takes text.", "name a file with an item a line"
                )
            sources = list(read_texts(path, self._texts_per_item))
        check_item_count(path, len(sources), "texts")
        return TextItems(path.name, sources)

    def built_in(self, purpose: Purpose) -> TextItems:
        file = resources.files(__package__).joinpath("passages.toml")
        pairs = tomllib.loads(file.read_text(encoding="utf-8"))[purpose]
        passages = [passage for _, passage in pairs]
        sources: list[Texts] = []
        for index, (query, passage) in enumerate(pairs):
            sentences = _SENTENCE_END.split(passage)
            if 1 in self._texts_per_item:
                for text in dict.fromkeys([query, passage, *sentences]):
                    sources.append((text,))
            else:
                # Each query meets texts that answer it, and others that do not.
                other_passage = passages[index - 1]
                other_sentence = _SENTENCE_END.split(passages[index - 2])[0]
                for text in dict.fromkeys([passage, sentences[0], other_passage, other_sentence]):
                    sources.append((query, text))
        return TextItems("the built-in text", sources)

    def example(self) -> Texts:
        return self.built_in("verification").sources[1]

    def batches(self, encoder: TextEncoder, sources: Sequence[Texts], least: int) -> dict[str, list[Texts]]:
        """A graph that would get too few texts has others joined, or cut, to its length."""
        batches: dict[str, list[Texts]] = {graph: [] for graph in encoder.lengths}
        for source in sources:
            graph = encoder.graph_for(encoder.count(source))
            batches[graph].append(source)
        for graph, batch in batches.items():
            missing = min(least, len(sources)) - len(batch)
            for number in range(missing):
                start = number * len(sources) // missing
                # The sizes go from all of the length down to just over half of it, so that every position has its
                # turn, and so has padding.
                tokens = encoder.lengths[graph] * (2 * missing - number) // (2 * missing)
                batch.append(_joined(encoder, sources, start, tokens))
        return batches


def _joined(encoder: TextEncoder, sources: Sequence[Texts], start: int, tokens: int) -> Texts:
    """The item at `start`, with those after it added to its last text until it has so many tokens."""
    item = sources[start]
    pieces = [item[-1]]
    count = encoder.count(item)
    characters = len(item[-1])
    while count < tokens:
        following = sources[(start + len(pieces)) % len(sources)][-1]
        characters += len(following) + 1
        if characters > MAX_CHARACTERS:
            break
        pieces.append(following)
        count += max(encoder.count_bare(f" {following}"), 1)  # A text may have no token at all.
    return (*item[:-1], " ".join(pieces))
