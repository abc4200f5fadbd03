"""The end of a build: run samples through each int8 file, and hold the results to the user's model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.litert_session import RunError
from inlay.backends.litert_trial import require_runnable
from inlay.backends.loader import LoadedComponent
from inlay.backends.micro.loader import open_int8_file
from inlay.bundle.manifest import Manifest
from inlay.graph.closeness import EXACT_DB
from inlay.place.plan import Plan
from inlay.program import Component
from inlay.quantize.compare import POOR_DB, ClosingSamples
from inlay.results import OutputScore, SampleRun


def run_samples(plans: Sequence[Plan], manifest: Manifest, folder: Path) -> tuple[SampleRun | None, list[str]]:
    """The scores, and warnings."""
    scores: list[OutputScore] = []
    warnings = []
    sources = []
    for plan in plans:
        component = plan.component
        stored = manifest.components[component.name]
        with progress.step("run the reference"):
            try:
                samples = ClosingSamples(plan)
                if component.encodings:
                    require_runnable(component.file_name, (folder / stored.stages[0].portable).read_bytes())
                loaded = LoadedComponent(component.name, stored, [open_int8_file(folder, stored)])
                own = samples.score(list(map(loaded.run, samples.inputs)))
            except RunError as error:
                if component.samples:
                    raise
                warnings.append(f"Nothing was proved, as a made-up sample does not suit the model. {error.cause}")
                continue
            warnings += [*samples.rewriting_warnings(), *_warnings(component, own)]
        scores += own
        sources.append(samples.name)
    data = ", ".join(dict.fromkeys(sources))
    return SampleRun("cpu", data, tuple(scores), tuple(scores), agrees=None) if scores else None, warnings


def _warnings(component: Component, scores: Sequence[OutputScore]) -> Iterator[str]:
    for score in scores:
        if score.sqnr_db < POOR_DB:
            yield (
                f'THE RESULT IS FAR FROM THE ORIGINAL: "{score.name}" of {score.graph} has only '
                f"{score.sqnr_db:.1f} dB. `inlay verify` names the layers."
            )
        elif component.encodings and component.is_tflite and score.sqnr_db < EXACT_DB:
            yield f'"{score.name}" is {score.sqnr_db:.1f} dB from the quantized original, and not bit for bit.'
