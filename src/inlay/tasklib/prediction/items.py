"""Photos and texts from the user's files or from the built-in text, and the samples that they make for each graph."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Literal

from inlay.errors import InputError, explain_os_errors
from inlay.load.media.images import is_image
from inlay.load.samples.dataset import Samples, left_out_note
from inlay.load.samples.sample_files import files_under
from inlay.load.samples.text_items import read_texts
from inlay.tasklib.prediction.task import Encoder, PredictionTask
from inlay.tasklib.prediction.text_encoder import MAX_CHARACTERS, TextEncoder

MAX_ITEMS = 100_000
Source = Path | tuple[str, ...]  # a photo's file, or one text or two
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")


@dataclass(frozen=True)
class Items:
    name: str
    sources: list[Source]
    folder: Path = Path()  # from which the photos are named
    notes: list[str] = field(default_factory=list)

    def name_of(self, source: Source) -> str:
        return source.relative_to(self.folder).as_posix() if isinstance(source, Path) else "\t".join(source)


def read_items(task: PredictionTask, path: Path) -> Items:
    """A photo or a folder of them, or a file of texts."""
    path = path.expanduser()
    with explain_os_errors(path):
        items = _photos(path) if task.takes == "photos" else _texts(path, task.texts_an_item)
    if not 1 <= len(items.sources) <= MAX_ITEMS:
        kind = "photos" if task.takes == "photos" else "texts"
        raise InputError(f"{path} holds {len(items.sources):,} {kind}.", f"give from 1 to {MAX_ITEMS:,}")
    return items


def built_in_items(task: PredictionTask, purpose: Literal["calibration", "verification"]) -> Items:
    text = resources.files(__package__).joinpath("passages.toml").read_text(encoding="utf-8")
    queries, passages = zip(*tomllib.loads(text)[purpose], strict=True)
    sentences = [_SENTENCE_END.split(passage) for passage in passages]
    sources: list[Source] = []
    for index, (query, passage) in enumerate(zip(queries, passages, strict=True)):
        if 1 in task.texts_an_item:
            sources += [(text,) for text in dict.fromkeys((query, passage, *sentences[index]))]
        else:  # Passages that answer the query, and others that do not.
            others = passages[index - 1], sentences[index - 2][0]
            sources += [(query, text) for text in dict.fromkeys((passage, sentences[index][0], *others))]
    return Items("the built-in text", sources)


def by_graph(encoder: Encoder, sources: Sequence[Source], graph: str, least: int) -> dict[str, list[Source]]:
    """The items that each graph would get at run time. One that gets fewer than `least` has others joined or cut."""
    if not isinstance(encoder, TextEncoder):
        return {graph: list(sources)}
    texts = [source for source in sources if isinstance(source, tuple)]
    routed: dict[str, list[Source]] = {name: [] for name in encoder.lengths}
    for source in texts:
        routed[encoder.graph_for(encoder.count(source))].append(source)
    for name, own in routed.items():
        wanted = min(least, len(texts)) - len(own)
        starts = (number * len(texts) // wanted for number in range(wanted))
        # From over half of the length to all of it, so that every position has its turn, and so has padding.
        sizes = (encoder.lengths[name] * (2 * wanted - number) // (2 * wanted) for number in range(wanted))
        own += [_joined(encoder, texts, start, size) for start, size in zip(starts, sizes, strict=True)]
    return routed


def as_samples(name: str, encoder: Encoder, graph: str, sources: Sequence[Source]) -> Samples:
    return Samples(name, len(sources), lambda: (encoder.encode(source, graph).arrays for source in sources))


def _joined(encoder: TextEncoder, texts: Sequence[tuple[str, ...]], start: int, tokens: int) -> tuple[str, ...]:
    """The item at `start`, with those after it added to its last text until it has so many tokens."""
    item = texts[start]
    pieces = [item[-1]]
    count = encoder.count(item)
    characters = len(item[-1])
    while count < tokens:
        following = texts[(start + len(pieces)) % len(texts)][-1]
        characters += len(following) + 1
        if characters > MAX_CHARACTERS:
            break
        pieces.append(following)
        count += max(encoder.count_bare(f" {following}"), 1)  # A text may have no token at all.
    return (*item[:-1], " ".join(pieces))


def _photos(path: Path) -> Items:
    if not path.is_dir():
        path.stat()
        return Items(path.name, [path], path.parent)
    files = files_under(path)
    photos = dict.fromkeys(filter(is_image, files))
    others = [file.relative_to(path).as_posix() for file in files if file not in photos]
    return Items(path.name, list(photos), path, left_out_note(path, others))


def _texts(path: Path, counts: range) -> Items:
    if path.is_dir() or (path.is_file() and is_image(path)):
        raise InputError(f"{path} is not a text file, and the model takes text.", "name a file with an item a line")
    return Items(path.name, list(read_texts(path, counts)))
