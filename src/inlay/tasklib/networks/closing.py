"""The check with which a build ends: samples through the whole bundle, held to the user's own model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from inlay import progress
from inlay.backends.loader import Loader
from inlay.backends.tflite_runtimes.session import MissingKernelError, RunError
from inlay.backends.toolchain import Emulated
from inlay.graph.closeness import EXACT_DB
from inlay.graph.cpu import CpuModel
from inlay.graph.opaque import opaque_results
from inlay.graph.operators import multiply_adds
from inlay.graph.probe import Probe
from inlay.graph.tensors import fed_as
from inlay.graph.values import is_float, name_of, results
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.load.samples.survey import Survey
from inlay.measures import Tally
from inlay.place.beyond_fp16 import leave_extremes_to_the_cpu
from inlay.place.plan import ON_THE_CPU, Plan
from inlay.quantize.compare import CLOSE_DB, Scorer
from inlay.quantize.judge import GOOD_DB, RANDOM, SQNR, WRONG_DB, judge, judge_chip, named
from inlay.results import OutputScore, SampleRun
from inlay.tasklib.networks.advice import remedy
from inlay.verdicts import Judgement, worst

_EMULATED = 1e9, range(1, 9)  # as many samples as a second allows
_MOST_FOR_AN_EMULATOR = 1e11  # multiply-adds in one sample, which take it about six minutes
_SAME_IN_FLOAT_DB = 50.0


class ComponentCheck:
    def __init__(
        self, plan: Plan, loader: Loader, tally: Tally | None, close_db: float | None, *, keeps_integers: bool
    ) -> None:
        """The `tally` is of the task's own measure, and is shared by all the components."""
        self._tally = tally
        self._close_db = close_db
        step = remedy(loader.bundle, came_quantized=bool(plan.component.encodings))
        self._advice = f"`inlay verify` names the layers where the error enters. {step}"
        self._keeps_integers = keeps_integers
        self.plan = plan
        self._component = component = plan.component
        original = component.open_reference()  # first, so that a fault of the user's model is told as such
        with progress.silenced():
            self._loaded = loaded = loader.load("cpu", [component.name]).components[component.name]
        self._stages = loaded.stored.stages
        self.data = component.samples or made_up_sample(component.inputs, component.typical_input)
        self._survey = component.survey or Survey.of(self.data)
        self._inputs = plan.affordable_samples(self.data, *ON_THE_CPU)
        self.for_emulator = self._inputs[: len(plan.affordable_samples(self.data, *_EMULATED))]
        self.most_telling_sample = self._inputs[0]  # the one on which the emulator did worst
        self._original = list(map(original, self._inputs))
        self._on_cpu = Scorer(component, made_up=self.data.is_made_up)
        for sample, expected in zip(self._inputs, self._original, strict=True):
            ours = loaded.run(sample)
            self._on_cpu.add(sample, ours, expected)
            if tally:
                tally.add(sample, ours, expected)
        # All the tensors between the stages, as the reference CPU makes them.
        self._tensors = [loaded.run_stages(sample) for sample in self.for_emulator]
        self._is_random = component.is_random(self._inputs[0])
        self._rewritten = self._score_rewritten()

    def feeds(self) -> dict[str, list[Sample]]:
        """What each stage of the chip's gets from the reference CPU, by its compiled file."""
        return {
            stage.compiled: [fed_as(session.input_shapes, tensors) for tensors in self._tensors]
            for stage, session in zip(self._stages, self._loaded.stages, strict=True)
            if stage.compiled
        }

    def on_cpu(self) -> list[OutputScore]:
        return self._on_cpu.scores()

    def on_emulator(self, emulated: Emulated) -> list[OutputScore]:
        """The model's outputs, each at its worst when any one stage runs on the emulator and the rest on the CPU."""
        if self._is_random:
            return []
        by_stage = []
        for number, (stage, session) in enumerate(zip(self._stages, self._loaded.stages, strict=True)):
            if stage.compiled:
                made = (dict(zip(session.output_names, arrays, strict=True)) for arrays in emulated[stage.compiled])
                runs = (
                    self._loaded.run(known | own, number + 1) for known, own in zip(self._tensors, made, strict=True)
                )
                by_stage.append(self._scorer(runs).scores(self._on_cpu))
        lowest = [min(scores, key=lambda score: score.sqnr_db) for scores in zip(*by_stage, strict=True)]
        if lowest:
            self.most_telling_sample = self._inputs[min(lowest, key=lambda score: score.sqnr_db).worst_sample]
        return lowest

    def chips_fault(self, emulated: Sequence[OutputScore]) -> Judgement | None:
        same_samples = self._scorer(self._loaded.run(tensors, len(self._stages)) for tensors in self._tensors)
        return judge_chip(emulated, same_samples.scores(self._on_cpu), self._close_db)

    def judgement(self, emulated: Sequence[OutputScore], all_emulated: int, whole: Judgement | None) -> Judgement:
        """`all_emulated` counts the samples of every component, as a task's tally does. A judgement of the `whole`
        bundle stands for that of this component's outputs."""
        if self._is_random:
            return Judgement("unchecked", RANDOM, "cpu")
        advice = self._survey.odd_sample or self._advice
        found = whole or judge(self.on_cpu(), "cpu", len(self._inputs), self._survey, advice, self._tally)
        found = worst([found, *self._rewriting_faults(), *self._rounding_faults()])
        if not emulated:
            return found
        if fault := self.chips_fault(emulated):
            return worst([fault, found])
        count = all_emulated if self._tally else len(self.for_emulator)
        agrees = f"{found.reason} The emulator agrees, on {'a sample of each graph' if whole else f'{count} of them'}."
        if found.verdict != "good":
            return found
        return replace(found, reason=agrees, ran_on="emulator", measured_on="cpu")

    def warnings(self) -> Iterator[str]:
        for score in self._rounded_again():
            yield f'"{score.name}" is {score.sqnr_db:.1f} dB from the quantized original, and not bit for bit.'

    def leave_extremes_to_the_cpu(self) -> bool:
        """A poor result on a made-up sample proves nothing, unless a tensor or a constant is beyond fp16. Returns
        whether the plan has changed."""
        is_poor = min(score.sqnr_db for score in self.on_cpu()) < GOOD_DB
        if not self.data.is_made_up or not is_poor or "fp16" not in self.plan.precisions().values():
            return False
        model, complete = self._component.runnable(self._component.model)
        names = {name_of(value) for node in model.graph for value in results(node) if is_float(value)}
        return leave_extremes_to_the_cpu(self.plan, Probe(model, names).with_noise(complete(self._inputs[0]), {}))

    def _rounded_again(self) -> list[OutputScore]:
        """The outputs that differ from a quantized file's own, on a chip that keeps its integers where it can."""
        if not (self._keeps_integers and self._component.encodings and self._component.tflite):
            return []
        return [score for score in self.on_cpu() if score.sqnr_db < EXACT_DB]

    def _rounding_faults(self) -> Iterator[Judgement]:
        """A quantized file has its own ranges, so even a made-up sample shows what rounding it again has cost. One
        such sample is a weak witness, so it is held to a higher limit than real ones are."""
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

    def _rewriting_faults(self) -> Iterator[Judgement]:
        """Any sample can show that the rewritten graph, still in float, is not the user's model."""
        for score in self._rewritten:
            if score.sqnr_db < _SAME_IN_FLOAT_DB:
                yield Judgement(
                    "wrong" if score.sqnr_db < WRONG_DB else "doubtful",
                    f"{named(score)} is {score.sqnr_db:.1f} dB from the original once the model is rewritten, still in "
                    "float. That is a fault of Inlay's; please report it.",
                    "cpu",
                )

    def _score_rewritten(self) -> list[OutputScore]:
        component = self._component
        # A quantized original rounds where the rewritten float graph does not, and opaque nodes have no float form.
        if component.encodings or self._is_random or opaque_results(component.model.graph):
            return []
        runs = map(CpuModel(component.model.clone()).run, self.for_emulator)
        shaped = ({spec.name: spec.shaped(run[spec.name]) for spec in component.outputs} for run in runs)
        return self._scorer(shaped).scores(self._on_cpu)

    def _scorer(self, outputs: Iterable[Sample]) -> Scorer:
        return Scorer(self._component, made_up=self.data.is_made_up).add_all(self._inputs, outputs, self._original)


class ClosingCheck:
    """Runs the reference CPU at once. The back end then runs `feeds` on its emulator, as it compiles."""

    def __init__(
        self,
        plans: Sequence[Plan],
        loader: Loader,
        whole: Judgement | None,
        close_db: Mapping[str, float],
        *,
        keeps_integers: bool,
    ) -> None:
        self._whole = whole
        self.warnings: list[str] = []
        self._checks: list[ComponentCheck] = []
        self._skipped: list[Judgement] = []
        self._emulates = all(sum(map(multiply_adds, plan.graph)) <= _MOST_FOR_AN_EMULATOR for plan in plans)
        if not self._emulates:
            self.warnings.append(
                "One sample would take an emulator many minutes, so none ran; `inlay verify --on emulator` does that."
            )
        measure = plans[0].component.measure
        tally = Tally(measure) if measure else None
        for plan in plans:
            try:
                self._checks.append(
                    ComponentCheck(
                        plan, loader, tally, close_db.get(plan.component.name), keeps_integers=keeps_integers
                    )
                )
                self.warnings += self._checks[-1].warnings()
            except MissingKernelError as error:
                self._skipped.append(Judgement("unchecked", f"Nothing was run: {error.cause}"))
            except RunError as error:
                if plan.component.samples:
                    raise
                self._skipped.append(Judgement("unchecked", f"A made-up sample does not suit the model. {error.cause}"))

    def feeds(self) -> dict[str, list[Sample]]:
        checks = self._checks if self._emulates else ()
        return {file: samples for check in checks for file, samples in check.feeds().items()}

    def leave_extremes_to_the_cpu(self) -> bool:
        moved = [check.leave_extremes_to_the_cpu() for check in self._checks]
        return any(moved)

    def miscomputed(self, emulated: Emulated) -> list[ComponentCheck]:
        """The checks in which the emulator differs from the reference CPU."""
        scored = ((check, check.on_emulator(emulated)) for check in self._checks if emulated)
        return [check for check, scores in scored if scores and check.chips_fault(scores)]

    def result(self, emulated: Emulated) -> tuple[SampleRun | None, Judgement]:
        scores = {check: check.on_emulator(emulated) if emulated else [] for check in self._checks}
        count = sum(len(check.for_emulator) for check in scores)
        judgement = worst(
            [*(check.judgement(each, count, self._whole) for check, each in scores.items()), *self._skipped]
        )
        if not scores:
            return None, judgement
        data = ", ".join(dict.fromkeys(check.data.name for check in scores))
        on_cpu = tuple(score for check in scores for score in check.on_cpu())
        if not emulated:
            return SampleRun("cpu", data, on_cpu, on_cpu, agrees=None), judgement
        outputs = tuple(score for check, each in scores.items() for score in each or check.on_cpu())
        return SampleRun("emulator", data, outputs, on_cpu, agrees=not self.miscomputed(emulated)), judgement
