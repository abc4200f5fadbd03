"""What a back end decides about quantizing: for any graph, and for a decoder that is fed a layer at a time."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from inlay.graph.arrays import Array, Floats
from inlay.graph.blocks import Matrix
from inlay.graph.encodings import Encoding
from inlay.graph.store import WeightStore
from inlay.load.recipe import Recipe
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder
from inlay.models.folding import FoldedWeights
from inlay.models.layer import Layer
from inlay.place.plan import Plan
from inlay.quantize.decoder.layer_steps import LayerSteps
from inlay.quantize.decoder.layerwise import LayerwiseRun
from inlay.quantize.decoder.mending import Mends
from inlay.quantize.decoder.record import DecoderRecord
from inlay.results import Precision

EITHER_WIDTH: tuple[Precision, ...] = ("w8a8", "w8a16")
GIVE_DATA = "add --calibration with real samples: an .npz, a folder of .npy files, or a folder of images"


class QuantPolicy(ABC):
    # Whether a model that came quantized is written out with its own integers, which any rewrite could change.
    keeps_given_integers = False

    @abstractmethod
    def precisions(self, recipe: Recipe, *, has_ranges: bool) -> tuple[Precision, ...]:
        """The precisions that a node may get, from the lowest. Raises InputError for options that the chip lacks."""

    def has_higher_precision(self, used: Collection[str]) -> bool:
        """Whether --precision could raise any node of a bundle whose nodes have these."""
        return False

    def needs_ranges(self, plan: Plan) -> bool:
        """Whether samples, if there are any, are to be run through the float graph."""
        return plan.requests.mentioned != {"fp16"}

    def settle(self, plan: Plan, *, has_data: bool) -> None:  # noqa: B027
        """Adjust the plan, once its ranges are known."""

    def unmet_by(self, graph: ir.Graph, given: Mapping[str, Encoding]) -> Iterator[str]:
        """What the chip asks of encodings, and these do not keep to."""
        return iter(())

    def choose_widths(self, plans: Sequence[Plan], goal_db: float | None) -> list[str]:
        """Fit the weights to the samples, and choose where a node could have several precisions. Returns warnings."""
        return []


class ConditionedWeights(ABC):
    """A decoder's float weights, in the form in which a back end rounds them. They give the model's own logits."""

    def __init__(self, folded: FoldedWeights) -> None:
        self.folded = folded
        self.config = folded.config

    def rope_tables(self, length: int) -> list[tuple[Floats, Floats]]:
        """Each RoPE's tables, as a text of this length uses them."""
        return [rope.tables(length) for rope in self.config.ropes]

    def positions(self, context_length: int) -> Floats | None:
        return self.folded.positions(context_length)

    @abstractmethod
    def embedding(self) -> Matrix: ...

    @abstractmethod
    def layer(self, index: int, factors: Floats | None) -> Layer:
        """`factors` are those that the back end's quantizer chose for the layer by calibration, once it has."""

    @abstractmethod
    def head(self) -> dict[str, Floats]:
        """The weights that the head's graph reads, by their names."""


@dataclass(frozen=True)
class StoredWeights:
    """What a quantizer made of its finished steps."""

    mask_depth: float
    extra_bytes: Mapping[str, int]  # that more bits would cost, for each matrix that can have them
    record: DecoderRecord = field(default_factory=DecoderRecord)
    bits_per_weight: float | None = None  # where a budget was spent
    could_be_leveled: Collection[str] = ()  # the tensors that `Mends.levels_more` would give finer steps
    notes: Sequence[str] = ()  # on any form that costs cycles, and that only some models need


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
    budget: float | None = None  # bits a weight, where matrices may differ in width
    uses_gptq: bool
    cache_dtype: Literal["uint8", "float16"]
    keys_are_columns = False
    draft_length = 0  # where the user names none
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
