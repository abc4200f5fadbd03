"""What a back end decides about a decoder, which is fed to it a layer at a time."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.store import WeightStore
from inlay.models.blocks.storage import StateStorage
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder
from inlay.models.folding import FoldedWeights
from inlay.quantize.decoder.conditioned import ConditionedWeights
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.record import DecoderRecord


@dataclass(frozen=True)
class StoredWeights:
    """What a quantizer made of its finished steps."""

    mask_depth: float
    # This is what more bits would cost, for each matrix that can have them.
    extra_bytes: Mapping[str, int]
    record: DecoderRecord = field(default_factory=DecoderRecord)
    # This is set where a budget was spent.
    bits_per_weight: float | None = None
    # `Mends.levels_more` would give these tensors finer steps.
    could_be_leveled: Collection[str] = ()
    # There is a sentence on any form that costs cycles, and that only some models need.
    notes: Sequence[str] = ()


class LayerQuantizer(ABC):
    """Quantizes a decoder in steps. Each step's result is a set of arrays, which the build cache keeps."""

    run: LayerwiseRun

    @abstractmethod
    def embedding(self) -> dict[str, Array]:
        """Round the embedding table, and start the `run` with the calibration text's embeddings."""

    @abstractmethod
    def layer(self, index: int) -> dict[str, Array]:
        """Calibrate and round one layer, and move the `run` past it."""

    @abstractmethod
    def head(self) -> dict[str, Array]: ...

    @abstractmethod
    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore, mends: Mends) -> StoredWeights:
        """Put the finished steps in the chip's `weights` and the host's `tables`."""

    @abstractmethod
    def quantize_graph(self, model: ir.Model, *, on_host: bool) -> None:
        """Give a float graph its stored weights and its precision. On the host, only its outputs change."""


class DecoderPolicy(ABC):
    """A back end's form of a decoder, for one build's options."""

    precision: str
    # Where matrices may differ in width, this is how many bits a weight may take on average.
    budget: float | None = None
    uses_gptq: bool
    state_storage: StateStorage
    # This is the draft length where the user names none.
    draft_length = 0
    warnings: Sequence[str] = ()

    @abstractmethod
    def builder(self, config: DecoderConfig, tokens: int, context_length: int, name: str) -> DecoderBuilder: ...

    @abstractmethod
    def conditioned(self, weights: FoldedWeights) -> ConditionedWeights: ...

    @abstractmethod
    def quantizer(
        self, weights: FoldedWeights, sequences: Sequence[Sequence[int]], context_length: int
    ) -> LayerQuantizer: ...

    def prefill_length(self, config: DecoderConfig, context_length: int) -> int:
        """The window where the user names none."""
        return 64

    def most_weights_in_a_part(self, graphs: int) -> int:
        """How many weights so many graphs may share in one binary."""
        return sys.maxsize

    def compiler_memory(self, weights: int, graphs: int) -> int:
        """The bytes needed to compile so many graphs over so many weights, or 0 if the build does not compile."""
        return 0
