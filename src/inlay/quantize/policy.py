"""What a back end decides about quantizing a graph that is calibrated whole."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from inlay.graph.encodings import Encoding
from inlay.load.recipe import Recipe
from inlay.place.plan import Plan
from inlay.results import Precision

EITHER_WIDTH: tuple[Precision, ...] = ("w8a8", "w8a16")
GIVE_DATA = "add --calibration with real samples: an .npz, a folder of .npy files, or a folder of images"


class QuantPolicy(ABC):
    # If this is set, a model that came quantized is written out with its own integers, which any rewrite could change.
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

    def open_to_samples(self, plan: Plan) -> list[ir.Node]:
        """The nodes on the NPU that `settle` would move to the CPU for some ranges."""
        return []

    def unmet_by(self, graph: ir.Graph, given: Mapping[str, Encoding]) -> Iterator[str]:
        """What the chip asks of encodings, and these do not keep to."""
        return iter(())

    def fit_weights(self, plans: Sequence[Plan]) -> None:  # noqa: B027
        """Round the weights by what their layers read of the samples."""
