"""What a back end can say of a bundle's speed on the chip itself, where its compiler only counts cycles."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from inlay.bundle.folder import Bundle
from inlay.results import OnChip


@dataclass(frozen=True, kw_only=True)
class DecoderWork:
    """What a decoder's steps do, at one context length."""

    context_length: int
    prefill_length: int
    # Every step reads all of these.
    weight_bytes: int
    cache_bytes: int
    # Every token meets so many weights of the layers, and has so many attention scores in all their heads.
    layer_weights: int
    scores: int


class Speeds(ABC):
    @abstractmethod
    def of_graphs(self, bundle: Bundle, *, may_compile: bool) -> list[OnChip]:
        """The milliseconds of each network's graph that has a stage on the chip, or none if that needs compiling."""

    @abstractmethod
    def of_decoder(self, work: DecoderWork) -> OnChip: ...
