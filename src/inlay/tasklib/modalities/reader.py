"""The items in the user's files, and the batch of them that each graph gets."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, TypeVar

from PIL import Image

from inlay.errors import InputError
from inlay.load.samples.dataset import Sample, Samples
from inlay.tasklib.modalities.encoder import ItemEncoder

MAX_ITEMS = 100_000
Purpose = Literal["calibration", "verification"]

# A source is an item before it is encoded, such as the file of a photo.
_Source = TypeVar("_Source")
_Encoder = TypeVar("_Encoder", bound=ItemEncoder)


@dataclass(frozen=True)
class Items(ABC, Generic[_Source]):
    name: str
    sources: list[_Source]
    # These tell the user what was left out.
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def name_of(self, source: _Source) -> str:
        """What a report calls the item."""

    def photo(self, source: _Source) -> Image.Image | None:
        """The item as a viewer shows it, if it is a photo."""
        return None


@dataclass(frozen=True, kw_only=True)
class FileItems(Items[Path]):
    """Items that are each a file, which is named by its path from the `folder`."""

    folder: Path

    def name_of(self, source: Path) -> str:
        return source.relative_to(self.folder).as_posix()


class ItemReader(ABC, Generic[_Source, _Encoder]):
    # The commands for plain tensors can read such items too, and so can save the model's raw outputs for them.
    reads_as_tensors = False
    # `verify --text` may name such items, in place of `--input`.
    takes_text_option = False

    @abstractmethod
    def read(self, path: Path) -> Items[_Source]:
        """The items in a file or a folder, of which there is at least one."""

    @abstractmethod
    def batches(self, encoder: _Encoder, sources: Sequence[_Source], least: int) -> dict[str, list[_Source]]:
        """The items that each graph would get at run time. One that would get fewer than `least` may get others."""

    @abstractmethod
    def example(self) -> object:
        """An item of Inlay's own, for a self-test."""

    def built_in(self, purpose: Purpose) -> Items[_Source] | None:
        """Items of Inlay's own that are real enough to calibrate or to judge a model."""
        return None


def check_item_count(path: Path, count: int, plural: str) -> None:
    if not 1 <= count <= MAX_ITEMS:
        raise InputError(f"{path} holds {count:,} {plural}.", f"give from 1 to {MAX_ITEMS:,}")


def as_samples(name: str, encoder: ItemEncoder, graph: str, sources: Sequence[object]) -> Samples:
    def read() -> Iterator[Sample]:
        for source in sources:
            yield encoder.encode(source, graph).arrays

    return Samples(name, len(sources), read)
