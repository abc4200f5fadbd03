"""What the choice of a precision needs of a back end."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.results import Precision

# Each node that is left to the build has the precisions at which the NPU takes it, the narrowest first.
Options = Mapping[ir.Node, Sequence[Precision]]
# A graph that the compiler fails on has these cycles, and so is slower than any that it takes.
FAILED_TO_COMPILE = sys.maxsize


class Evaluator(ABC):
    # A model with no task must reach this SQNR, unless the user asks for another.
    goal_db: float
    # Where nothing meets the goal, a candidate that is this close to the best counts as equally good.
    slack_db: float

    @abstractmethod
    def options(self, plan: Plan) -> Options:
        """There are none where nothing is to be chosen."""

    @abstractmethod
    def outputs(self, plan: Plan, samples: Sequence[Sample]) -> list[Sample]:
        """Run the whole planned graph on the CPU, computing as the chip would."""

    @abstractmethod
    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        """The estimate for each model, summed over its graphs, if the compiler has one."""
