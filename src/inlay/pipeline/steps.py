"""The steps between a task's program and a finished bundle, in their one order."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from inlay import resources
from inlay.backends.loader import Loader
from inlay.backends.registry import loader_for
from inlay.backends.toolchain import Compiled, Toolchain
from inlay.bundle.manifest import Manifest, StoredJudgement
from inlay.errors import InputError, VendorError
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample
from inlay.pipeline.new_manifest import new_manifest
from inlay.tasklib.choice import match_task
from inlay.tasklib.program import Build, Model, ModelOutcome, Program, WrittenModel
from inlay.tasklib.recipes import refuse_options_of_others
from inlay.tasklib.task import Task
from inlay.verdicts import worst


@dataclass(frozen=True)
class Built:
    compiled: Compiled
    # That of the model with the worst verdict, with the warnings, repairs and reused steps of all of them.
    outcome: ModelOutcome


def open_program(recipe: Recipe, toolchain: Toolchain, *, for_check: bool = False) -> tuple[Task, Program]:
    """Find the task that the recipe's models are for, and have it read them."""
    match = match_task(recipe)
    tools = match.task.tools()
    if for_check and tools.why_no_check:
        raise InputError(
            f"{recipe.model[0]} is not an ONNX or TFLite model.", f"name such a file; {tools.why_no_check}"
        )
    refuse_options_of_others(match.task, match.recipe)
    return match.task, tools.program(match.found, match.recipe, toolchain)


def build_models(task: Task, build: Build) -> Built:
    """Quantize each model, and then write, check and compile them until none has anything to change."""
    for model in build.program.models:
        with build.pending.writing(model.name):
            model.quantize(build)

    attempts = _Attempts(task, build)
    while True:
        compiled = attempts.try_once()
        if compiled is not None:
            return _judged(compiled, build.program.models)


class _Attempts:
    """The compiler and its emulator have the last word. A model that changes for them is written again, by itself."""

    def __init__(self, task: Task, build: Build) -> None:
        self._task = task
        self._build = build
        self._models = build.program.models
        self._written: dict[str, WrittenModel] = {}
        self._is_first_try = True

    def try_once(self) -> Compiled | None:
        """Returns None if a model has changed, and another try is needed."""
        build = self._build
        fresh = [model for model in self._models if model.name not in self._written]
        manifest = self._write(fresh)
        loader = loader_for(build.pending.as_bundle(manifest))

        compiled = None
        if self._is_first_try and self._can_check_beside_compiler(manifest):
            with ThreadPoolExecutor(1) as pool:
                checking = pool.submit(self._check, fresh, loader)
                compiled = self._compile(manifest)
            checking.result()
        else:
            self._check(fresh, loader)
        self._is_first_try = False
        if self._clear([model for model in fresh if model.mend(build)]):
            return None

        if compiled is None:
            try:
                compiled = self._compile(manifest)
            except VendorError:
                if self._clear([model for model in self._models if model.replan_refused(build)]):
                    return None
                raise
        if self._clear([model for model in self._models if model.repair_miscomputed(build, compiled.emulated)]):
            return None
        return compiled

    def _write(self, models: Sequence[Model]) -> Manifest:
        build = self._build
        for model in models:
            with build.pending.writing(model.name):
                self._written[model.name] = model.write(build)
        for name, content in build.program.files.items():
            build.pending.add(name, "host").write_bytes(content)
        in_order = {model.name: self._written[model.name] for model in self._models}
        return new_manifest(self._task, build.program, in_order, build.toolchain.chip)

    def _check(self, models: Sequence[Model], loader: Loader) -> None:
        for model in models:
            model.check(self._build, loader)

    def _can_check_beside_compiler(self, manifest: Manifest) -> bool:
        """One binary is a small model's, and leaves a core and memory free."""
        if manifest.backend in self._build.toolchain.compiled_on_device:
            return False
        if len(manifest.binaries) != 1 or resources.cores() == 1:
            return False
        return all(model.is_checked_beside_compiler for model in self._models)

    def _compile(self, manifest: Manifest) -> Compiled:
        toolchain = self._build.toolchain
        if manifest.backend in toolchain.compiled_on_device:
            return Compiled(manifest)
        feeds: dict[str, Sequence[Sample]] = {}
        for model in self._models:
            feeds.update(model.emulator_feeds())
        return toolchain.compile(self._build.pending, manifest, feeds)

    def _clear(self, changed: Sequence[Model]) -> bool:
        """Remove the files of the models that have changed, and say whether there were any."""
        for model in changed:
            self._build.pending.clear(model.name)
            del self._written[model.name]
        return bool(changed)


def _judged(compiled: Compiled, models: Sequence[Model]) -> Built:
    outcomes = [model.outcome(compiled.emulated) for model in models]
    # The last model gives the answer, so of equal verdicts its own says the most.
    judgement = worst(outcome.judgement for outcome in reversed(outcomes))
    deciding = next(outcome for outcome in outcomes if outcome.judgement is judgement)

    warnings: list[str] = []
    repairs: list[str] = []
    reused_steps = 0
    sample_run = None
    for outcome in outcomes:
        warnings += outcome.warnings
        repairs += outcome.repairs
        reused_steps += outcome.reused_steps
        sample_run = sample_run or outcome.sample_run

    manifest = compiled.manifest.changed(
        judgement=StoredJudgement.of(judgement.seconded_by(compiled.runtime_check)),
        changes=compiled.manifest.changes.changed(repairs=tuple(repairs)),
    )
    overall = ModelOutcome(judgement, deciding.samples, sample_run, warnings, repairs, reused_steps)
    return Built(replace(compiled, manifest=manifest), overall)
