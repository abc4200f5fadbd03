"""Run and estimate the plans among which `auto` chooses, on a chip that has 8 and 16 bits."""

from collections.abc import Callable, Sequence
from pathlib import Path

from inlay import progress
from inlay.backends.micro.policy import Int8Policy
from inlay.backends.tflite_runtimes.choice import open_tflite, runtime_for
from inlay.backends.tflite_runtimes.session import MissingKernelError
from inlay.errors import VendorError
from inlay.files import scratch_folder
from inlay.graph.tensors import fed_as
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.evaluator import FAILED_TO_COMPILE, Evaluator, Options
from inlay.quantize.judge import GOOD_DB
from inlay.quantize.originals import Run, run_side_by_side
from inlay.quantize.policy import EITHER_WIDTH
from inlay.results import GraphEstimate
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.for_tflm import for_tflm

# This compiles one file to another, and returns its estimate first.
RunCompiler = Callable[[Path, Path], tuple[GraphEstimate, dict[str, str]]]


class MicroEvaluator(Evaluator):
    # Activations of 16 bits cost about twice the cycles and the SRAM, so they must be needed, and must gain much.
    goal_db = GOOD_DB
    slack_db = 3.0

    def __init__(self, policy: Int8Policy, run_compiler: RunCompiler) -> None:
        self._policy = policy
        self._run_compiler = run_compiler

    def options(self, plan: Plan) -> Options:
        component = plan.component
        if len(plan.requests.default) == 1 or component.came_quantized or not component.samples:
            return {}
        try:
            runtime_for(component.name, to_bytes(self._policy.quantized(plan).file))
        except MissingKernelError:  # Nothing here can run the file, which the verdict says.
            return {}
        # `node_widths` keeps to 8 bits whatever has no wider form.
        return dict.fromkeys(plan.graph, EITHER_WIDTH)

    def outputs(self, plan: Plan, samples: Sequence[Sample]) -> list[Sample]:
        component = plan.component
        written = self._policy.quantized(plan)
        content = to_bytes(for_tflm(written.file))

        def open_run() -> Run:
            session = open_tflite(component.name, content, written.channels_last, component.outputs)
            return lambda sample: component.shaped(session.run(fed_as(session.input_shapes, sample)))

        return run_side_by_side(component, open_run, samples)

    def cycles(self, models: Sequence[Sequence[Plan]]) -> list[int] | None:
        """The compiler counts an operator on the CPU as 0 cycles, so a file that has more of those may seem faster."""
        totals = []
        with progress.step("estimate each precision", len(models)) as advance:
            for plans in models:
                totals.append(sum(self._cycles(plan) for plan in plans))
                advance(1)
        return totals

    def _cycles(self, plan: Plan) -> int:
        with scratch_folder() as scratch:
            source = scratch / "model.tflite"
            source.write_bytes(to_bytes(self._policy.quantized(plan).file))
            try:
                estimate, _ = self._run_compiler(source, scratch / "compiled.tflite")
            except VendorError:
                return FAILED_TO_COMPILE
        return estimate.cycles or 0
