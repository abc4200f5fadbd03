"""Hold a quantized graph's outputs to the float graph's, on a few samples."""

from collections.abc import Iterable, Sequence

from inlay.graph.closeness import Closeness
from inlay.graph.cpu import CpuModel
from inlay.load.samples import Sample, made_up_sample
from inlay.place.plan import Plan
from inlay.results import OutputScore

# An emulator differs from the reference CPU when it is this much further from float, and is not close anyway.
MARGIN_DB = 8.0
CLOSE_DB = 30.0
POOR_DB = 15.0
_SAME_IN_FLOAT_DB = 50.0
_CLOSING_SAMPLES = range(1, 9)
_CLOSING_MULTIPLY_ADDS = 1e9  # about a second of an emulator's time


def scored(graph: str, names: Iterable[str], pairs: Iterable[tuple[Sample, Sample]]) -> list[OutputScore]:
    """The score of each named output, over pairs of our results and the expected ones."""
    scores = {name: Closeness() for name in names}
    for ours, expected in pairs:
        for name, score in scores.items():
            score.add(ours[name], expected[name])
    return [OutputScore(name, each.sqnr_db, each.cosine, each.top1, graph) for name, each in scores.items()]


def differs_from_reference(emulated: OutputScore, reference: OutputScore) -> bool:
    return emulated.sqnr_db < min(reference.sqnr_db - MARGIN_DB, CLOSE_DB)


class ClosingSamples:
    """The samples with which a build ends, and what the user's model makes of them."""

    def __init__(self, plan: Plan) -> None:
        self._component = plan.component
        data = plan.component.samples or made_up_sample(plan.component.inputs)
        self.name = data.name
        self.inputs = plan.affordable_samples(data, _CLOSING_MULTIPLY_ADDS, _CLOSING_SAMPLES)
        self.original = list(map(plan.component.open_reference(), self.inputs))

    def score(self, outputs: Sequence[Sample]) -> list[OutputScore]:
        return scored(self._component.name, outputs[0], zip(outputs, self.original, strict=True))

    def rewriting_warnings(self) -> list[str]:
        """Warn if the rewritten float graph differs from the original, unless that was quantized, and so must."""
        component = self._component
        if component.encodings:
            return []
        runs = map(CpuModel(component.model.clone()).run, self.inputs)
        rewritten = [{spec.name: spec.shaped(run[spec.name]) for spec in component.outputs} for run in runs]
        return [
            f'THE REWRITTEN MODEL DIFFERS: in float, "{score.name}" of {component.name} is {score.sqnr_db:.1f} dB '
            "from the original. Unless the model draws random numbers, that is a fault of Inlay's."
            for score in self.score(rewritten)
            if score.sqnr_db < _SAME_IN_FLOAT_DB
        ]
