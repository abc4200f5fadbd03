"""One item, as the inputs of one of a bundle's graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from inlay.graph.arrays import Array
from inlay.graph.tensors import TensorSpec
from inlay.load.media.preprocessing import Preprocessing, Region
from inlay.tasklib.modalities.options import ItemOptions

if TYPE_CHECKING:
    from inlay.graph.expressions import Expr, HostGraph

# The inputs of each graph are listed under the graph's name.
InputsByGraph = Mapping[str, Sequence[TensorSpec]]


@dataclass(frozen=True)
class Item:
    """A photo or a text, as one of the bundle's graphs takes it."""

    graph: str
    arrays: dict[str, Array]
    # The item's result repeats these, such as that it was cut.
    facts: dict[str, Any] = field(default_factory=dict)
    # This is the part of a photo that the model sees.
    region: Region = (0, 0, 1, 1)
    # These are a photo's width and height.
    size: tuple[int, int] | None = None
    text: str = ""
    # Where the task needs them, these are the start and the end of each word of the text.
    words: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class ItemInGraph:
    """An `Item` as tensors, in the graph of an export's whole task. A photo's region and size are doubles."""

    arrays: Mapping[str, Expr]
    region: Expr | None = None
    size: Expr | None = None

    @property
    def region_and_size(self) -> tuple[Expr, Expr]:
        assert self.region is not None, "only a task of photos asks for them"
        assert self.size is not None
        return self.region, self.size


class EncodesInGraph(ABC):
    """An encoder whose steps an export can hold as a graph."""

    @property
    @abstractmethod
    def graphs_by_capacity(self) -> Sequence[str]:
        """The bundle's graphs, from the one that takes the most."""

    @abstractmethod
    def encode_in(self, host: HostGraph, graph: str) -> ItemInGraph:
        """Add inputs for an item as an application holds it, and the steps that make it into those of `graph`."""

    @abstractmethod
    def held_and_encoded(self, item: object, graph: str) -> tuple[dict[str, Array], Item]:
        """The item as those inputs, and what the encoder itself makes of the same."""

    def task_instructions(self) -> list[str]:
        """What is left for the application to do, beyond what the inputs say of themselves."""
        return []


class ItemEncoder(ABC):
    """The model's own preprocessing."""

    # It refuses every item, as nothing says how one becomes the graph's input.
    takes_only_arrays = False

    @abstractmethod
    def encode(self, item: object, graph: str | None = None) -> Item:
        """The item as `graph` takes it, or else as the graph that suits it best does."""

    @abstractmethod
    def instructions(self) -> str:
        """What `encode` does, for whoever must do the same in another language."""

    def windows(self, item: object, options: ItemOptions) -> list[Item]:
        """What the graphs must run to answer a user's item."""
        return [self.encode(item)]

    @property
    def prompts(self) -> dict[str, str]:
        """What may go before an item, by name."""
        return {}

    @property
    def photo_preprocessing(self) -> Preprocessing | None:
        """The steps that make a photo into an input, which an export writes out as code."""
        return None
