"""What a back end decides about quantizing: for any graph, and for a decoder that is fed a layer at a time."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

import onnx_ir as ir

from inlay.graph.arrays import Array
from inlay.graph.encodings import Encoding
from inlay.graph.store import WeightStore
from inlay.load.recipe import Recipe
from inlay.models.config import DecoderConfig
from inlay.models.decoder import DecoderBuilder
from inlay.models.folding import FoldedWeights
from inlay.place.plan import Plan
from inlay.quantize.layer_steps import LayerSteps
from inlay.quantize.layerwise import LayerwiseRun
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


class LayerQuantizer(ABC):
    """Quantizes a decoder in steps. Each step's result is a set of arrays, which the build cache keeps."""

    run: LayerwiseRun
    bits_per_weight: float | None = None  # where a budget was spent

    @abstractmethod
    def embedding(self) -> dict[str, Array]:
        """Round the embedding table, and start the `run` with the calibration text's embeddings."""

    @abstractmethod
    def layer(self, index: int) -> dict[str, Array]:
        """Calibrate and round one layer, and move the `run` past it."""

    @abstractmethod
    def head(self) -> dict[str, Array]: ...

    @abstractmethod
    def store(self, steps: LayerSteps, weights: WeightStore, tables: WeightStore) -> float:
        """Put the finished steps in the chip's `weights` and the host's `tables`. Returns the mask's depth."""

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
