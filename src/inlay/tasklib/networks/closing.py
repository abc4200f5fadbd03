"""The check with which a build ends: samples through the whole bundle, held to the user's own model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from inlay import progress
from inlay.backends.loader import Loader
from inlay.backends.tflite_runtimes.session import MissingKernelError, RunError
from inlay.backends.toolchain import Emulated
from inlay.graph.arrays import Array
from inlay.graph.closeness import EXACT_DB
from inlay.graph.cpu import CpuModel
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import multiply_adds
from inlay.graph.probe import Probe
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_float, node_outputs
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.place.beyond_fp16 import leave_extremes_to_the_cpu
from inlay.place.plan import ON_THE_CPU, Plan
from inlay.quantize.compare import CLOSE_DB, Scorer
from inlay.quantize.judge import GOOD_DB, RANDOM, SQNR, WRONG_DB, judge, judge_chip, named
from inlay.quantize.originals import OriginalOutputs
from inlay.results import OutputScore, SampleRun
from inlay.tasklib.networks.advice import remedy
from inlay.verdicts import Judgement, worst

# These multiply-adds and counts give the emulator as many samples as a second allows.
_EMULATED = 1e9, range(1, 9)
# This many multiply-adds in one sample take an emulator about six minutes.
_MOST_FOR_AN_EMULATOR = 1e11
_SAME_IN_FLOAT_DB = 50.0


class ComponentCheck:
    """Holds one component to the user's model on the reference CPU, and the emulator to the reference CPU."""

    def __init__(
        self,
        plan: Plan,
        loader: Loader,
        originals: OriginalOutputs,
        tally: Tally | None,
        close_db: float | None,
        *,
        keeps_integers: bool,
    ) -> None:
        """The `tally` is of the task's own measure, and is shared by all the components."""
        self._tally = tally
        self._close_db = close_db
        step = remedy(loader.bundle, came_quantized=plan.component.came_quantized)
        self._advice = f"`inlay verify` names the layers where the error enters. {step}"
        self._keeps_integers = keeps_integers
        self.plan = plan
        component = plan.component
        self._component = component

        self.data = component.samples or made_up_sample(component.inputs, component.typical_input)
        self._survey = component.survey or Survey.of(self.data)
        self._inputs = plan.affordable_samples(self.data, *ON_THE_CPU)
        emulated_count = len(plan.affordable_samples(self.data, *_EMULATED))
        self.for_emulator = self._inputs[:emulated_count]
        # Once the emulator has run, this is the sample on which it did worst.
        self.most_telling_sample = self._inputs[0]

        # The user's model runs first, so that a fault of its own is told as such.
        self._original = originals.of(component, self._inputs)
        with progress.silenced():
            loaded = loader.load("cpu", [component.name]).components[component.name]
        self._loaded = loaded
        self._stages = loaded.stored.stages

        self._on_cpu = Scorer(component, made_up=self.data.is_made_up)
        for sample, expected in zip(self._inputs, self._original, strict=True):
            ours = loaded.run(sample)
            self._on_cpu.add(sample, ours, expected)
            if tally:
                tally.add(sample, ours, expected)
        # These are all the tensors between the stages, as the reference CPU makes them.
        self._tensors = [loaded.run_stages(sample) for sample in self.for_emulator]
        self._is_random = component.is_random(self._inputs[0])
        self._rewritten = self._score_rewritten()
        self._published = self._score_published()

    def feeds(self) -> dict[str, list[Sample]]:
        """What each stage of the chip's gets from the reference CPU, by its compiled file."""
        feeds = {}
        for stage, session in zip(self._stages, self._loaded.stages, strict=True):
            if stage.compiled:
                feeds[stage.compiled] = [fed_as(session.input_shapes, tensors) for tensors in self._tensors]
        return feeds

    def on_cpu(self) -> list[OutputScore]:
        return self._on_cpu.scores()

    def on_emulator(self, emulated: Emulated) -> list[OutputScore]:
        """The model's outputs, each at its worst when any one stage runs on the emulator and the rest on the CPU."""
        if self._is_random:
            return []
        by_stage = []
        for number, stage in enumerate(self._stages):
            if stage.compiled:
                runs = self._runs_after(number, emulated[stage.compiled])
                by_stage.append(self._scorer(runs).scores(self._on_cpu))
        if not by_stage or not by_stage[0]:
            return []

        worst_scores = []
        for index in range(len(by_stage[0])):
            worst_scores.append(_lowest(scores[index] for scores in by_stage))
        self.most_telling_sample = self._inputs[_lowest(worst_scores).worst_sample]
        return worst_scores

    def _runs_after(self, number: int, emulated: Sequence[Sequence[Array]]) -> Iterator[Sample]:
        """For each sample, the model's outputs when the CPU goes on from the emulator's results for this stage."""
        names = self._loaded.stages[number].output_names
        for on_cpu, arrays in zip(self._tensors, emulated, strict=True):
            from_emulator = dict(zip(names, arrays, strict=True))
            yield self._loaded.run(on_cpu | from_emulator, first_stage=number + 1)

    def chips_fault(self, emulated: Sequence[OutputScore]) -> Judgement | None:
        # Starting after the last stage runs nothing, and only picks the outputs from the reference CPU's tensors.
        on_cpu = (self._loaded.run(tensors, first_stage=len(self._stages)) for tensors in self._tensors)
        same_samples = self._scorer(on_cpu).scores(self._on_cpu)
        return judge_chip(emulated, same_samples, self._close_db)

    def judgement(self, emulated: Sequence[OutputScore], all_emulated: int, whole: Judgement | None) -> Judgement:
        """The verdict on this component.

        `all_emulated` counts the samples of every component, as a task's tally does. A judgement of the `whole`
        bundle stands for that of this component's outputs.
        """
        if self._is_random:
            return Judgement("unchecked", RANDOM, "cpu")
        found = whole
        if found is None:
            advice = self._survey.odd_sample or self._advice
            found = judge(self.on_cpu(), "cpu", len(self._inputs), self._survey, advice, self._tally)
        found = worst([found, *self._rewriting_faults(), *self._rounding_faults(), *self._published_faults()])
        if not emulated:
            return found

        fault = self.chips_fault(emulated)
        if fault is not None:
            return worst([fault, found])
        if found.verdict != "good":
            return found

        if whole is not None:
            samples = "a sample of each graph"
        elif self._tally:
            samples = f"{all_emulated} of them"
        else:
            samples = f"{len(self.for_emulator)} of them"
        reason = f"{found.reason} The emulator agrees, on {samples}."
        return replace(found, reason=reason, ran_on="emulator", measured_on="cpu")

    def warnings(self) -> Iterator[str]:
        for score in self._rounded_again():
            yield f'"{score.name}" is {score.sqnr_db:.1f} dB from the quantized original, and not bit for bit.'
        if self._published:
            yield (
                f"{self._component.file_name} rounds its activations to new scales in each run, which no NPU does. "
                "The verdict is against its weights without that rounding, from which the file itself is "
                f"{self._published.sqnr_db:.1f} dB."
            )

    def leave_extremes_to_the_cpu(self) -> bool:
        """Move the nodes whose tensors are beyond fp16 to the CPU. Returns whether the plan has changed.

        That is the only thing which a poor result on a made-up sample can prove.
        """
        is_poor = min(score.sqnr_db for score in self.on_cpu()) < GOOD_DB
        if not self.data.is_made_up or not is_poor or "fp16" not in self.plan.precisions().values():
            return False
        model, complete = self._component.runnable(self._component.model)
        names = {value.name for value in node_outputs(model.graph) if value.name and is_float(value)}
        probe = Probe(model, names)
        tensors = probe.with_noise(complete(self._inputs[0]), {})
        return leave_extremes_to_the_cpu(self.plan, tensors)

    def _rounded_again(self) -> list[OutputScore]:
        """The outputs that differ from a quantized file's own, on a chip that keeps its integers where it can."""
        if not (self._keeps_integers and self._component.came_quantized and self._component.tflite):
            return []
        return [score for score in self.on_cpu() if score.sqnr_db < EXACT_DB]

    def _rounding_faults(self) -> Iterator[Judgement]:
        """A quantized file has its own ranges, so even a made-up sample shows what rounding it again has cost.

        One such sample is weak evidence, so it is held to a higher limit than real ones are.
        """
        for score in self._rounded_again():
            if self.data.is_made_up and score.sqnr_db < CLOSE_DB:
                yield Judgement(
                    "doubtful",
                    f"The chip cannot take the file's own integers, and once they are rounded again {named(score)} is "
                    f"{score.sqnr_db:.1f} dB from the file's on the reference CPU, for a made-up sample. "
                    "`inlay verify --input` shows what that costs on real ones; or build from the float model.",
                    "cpu",
                    SQNR,
                    score.sqnr_db,
                )

    def _published_faults(self) -> Iterator[Judgement]:
        """The reference of a dynamically quantized file is of Inlay's making, so it is held to the file in turn."""
        if self._published and self._published.sqnr_db < WRONG_DB:
            reason = (
                f"{named(self._published)} of the file is only {self._published.sqnr_db:.1f} dB from what its own "
                "weights give in float, so its answers depend on how it rounds. Build from the float model."
            )
            yield Judgement("doubtful", reason, "cpu")

    def _score_published(self) -> OutputScore | None:
        component = self._component
        if component.as_published is None or self._is_random:
            return None
        run = component.as_published.open()
        runs = (run(component.fixed | sample) for sample in self.for_emulator)
        return _lowest(self._scorer(runs).scores(self._on_cpu))

    def _rewriting_faults(self) -> Iterator[Judgement]:
        """Any sample can show that the rewritten graph, still in float, is not the user's model."""
        for score in self._rewritten:
            reason = (
                f"{named(score)} is {score.sqnr_db:.1f} dB from the original once the model is rewritten, still in "
                "float. That is a fault of Inlay's; please report it."
            )
            if score.sqnr_db < WRONG_DB:
                yield Judgement("wrong", reason, "cpu")
            elif score.sqnr_db < _SAME_IN_FLOAT_DB:
                yield Judgement("doubtful", reason, "cpu")

    def _score_rewritten(self) -> list[OutputScore]:
        component = self._component
        # A quantized original rounds where the rewritten float graph does not, and opaque nodes have no float form.
        if component.came_quantized or self._is_random or opaque_results(component.model.graph):
            return []
        return self._scorer(self._runs_in_float()).scores(self._on_cpu)

    def _runs_in_float(self) -> Iterator[Sample]:
        model = CpuModel(self._component.model.clone())
        for sample in self.for_emulator:
            yield self._component.shaped(model.run(sample))

    def _scorer(self, outputs: Iterable[Sample]) -> Scorer:
        return Scorer(self._component, made_up=self.data.is_made_up).add_all(self._inputs, outputs, self._original)


def _lowest(scores: Iterable[OutputScore]) -> OutputScore:
    return min(scores, key=lambda score: score.sqnr_db)


def _suits_an_emulator(plan: Plan) -> bool:
    return sum(multiply_adds(node) for node in plan.graph) <= _MOST_FOR_AN_EMULATOR


class ClosingCheck:
    """Runs the reference CPU at once. The back end then runs `feeds` on its emulator, as it compiles."""

    def __init__(
        self,
        plans: Sequence[Plan],
        loader: Loader,
        originals: OriginalOutputs,
        whole: Judgement | None,
        close_db: Mapping[str, float],
        *,
        keeps_integers: bool,
    ) -> None:
        self._whole = whole
        self.warnings: list[str] = []
        self._checks: list[ComponentCheck] = []
        self._skipped: list[Judgement] = []
        self._emulates = all(_suits_an_emulator(plan) for plan in plans)
        if not self._emulates:
            self.warnings.append(
                "One sample would take an emulator many minutes, so none ran; `inlay verify --on emulator` does that."
            )
        measure = plans[0].component.measure
        tally = None
        if measure:
            tally = Tally(measure)
        for plan in plans:
            own_close_db = close_db.get(plan.component.name)
            try:
                check = ComponentCheck(plan, loader, originals, tally, own_close_db, keeps_integers=keeps_integers)
                self._checks.append(check)
                self.warnings += check.warnings()
            except MissingKernelError as error:
                self._skipped.append(Judgement("unchecked", f"Nothing was run: {error.cause}"))
            except RunError as error:
                if plan.component.samples:
                    raise
                self._skipped.append(Judgement("unchecked", f"A made-up sample does not suit the model. {error.cause}"))

    def feeds(self) -> dict[str, list[Sample]]:
        feeds: dict[str, list[Sample]] = {}
        if self._emulates:
            for check in self._checks:
                feeds.update(check.feeds())
        return feeds

    def leave_extremes_to_the_cpu(self) -> bool:
        has_moved = False
        for check in self._checks:
            if check.leave_extremes_to_the_cpu():
                has_moved = True
        return has_moved

    def miscomputed(self, emulated: Emulated) -> list[ComponentCheck]:
        """The checks in which the emulator differs from the reference CPU."""
        if not emulated:
            return []
        failed = []
        for check in self._checks:
            scores = check.on_emulator(emulated)
            if scores and check.chips_fault(scores):
                failed.append(check)
        return failed

    def result(self, emulated: Emulated) -> tuple[SampleRun | None, Judgement]:
        emulated_count = sum(len(check.for_emulator) for check in self._checks)
        judgements = []
        on_cpu: list[OutputScore] = []
        outputs: list[OutputScore] = []
        agrees = True
        for check in self._checks:
            cpu_scores = check.on_cpu()
            emulator_scores = []
            if emulated:
                emulator_scores = check.on_emulator(emulated)
            if emulator_scores and check.chips_fault(emulator_scores):
                agrees = False
            judgements.append(check.judgement(emulator_scores, emulated_count, self._whole))
            on_cpu += cpu_scores
            outputs += emulator_scores or cpu_scores

        judgement = worst([*judgements, *self._skipped])
        if not self._checks:
            return None, judgement
        data = ", ".join(dict.fromkeys(check.data.name for check in self._checks))
        if not emulated:
            return SampleRun("cpu", data, tuple(on_cpu), tuple(on_cpu), agrees=None), judgement
        return SampleRun("emulator", data, tuple(outputs), tuple(on_cpu), agrees=agrees), judgement
