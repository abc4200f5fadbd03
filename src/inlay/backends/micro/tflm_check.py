"""Close a build on TensorFlow Lite Micro, which has the last word on what stays on the CPU, and gives the arena."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from inlay.backends.micro.int8_file import WRITE_IT_OTHERWISE, NoKernelError
from inlay.backends.micro.tflm_runs import Runs, TflmJob, TflmResult, run_on_tflm, steps_apart
from inlay.backends.tflite_runtimes.choice import open_tflite
from inlay.backends.tflite_runtimes.session import TFLM, MissingKernelError, RunError
from inlay.graph.arrays import Array
from inlay.graph.tensors import fed_as
from inlay.load.samples.dataset import Sample
from inlay.tflite.flatbuffer import to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.objects import RESOURCE, Flatbuffer, Operator, Tensor
from inlay.tflite.state import VARIABLE_OPERATORS
from inlay.tflite.tflm_kernels import is_users_own, what_is_lacking
from inlay.verdicts import Judgement

# The two runtimes round some operators differently, by a step or so each. Much more than that is another result.
MOST_STEPS = 8
# For each run, these are the values of some of a file's tensors.
Values = Sequence[dict[Tensor, Array]]


@dataclass(frozen=True)
class TflmCheck:
    """The jobs for one file: its operators on the CPU, fed with what LiteRT computes for the NPU; and all of it."""

    name: str
    cpu_part: Flatbuffer | None
    # This is None if there is no kernel for some operator of the NPU's, in any form.
    whole: Flatbuffer | None
    values: Values
    # If LiteRT cannot run the file, the values are TensorFlow Lite Micro's own.
    is_reference: bool

    @classmethod
    def prepare(
        cls,
        name: str,
        file: Flatbuffer,
        on_cpu: Collection[Operator],
        samples: Sequence[Sample],
        channels_last: Collection[str],
    ) -> "TflmCheck":
        cpu_part = _cpu_part(file, on_cpu)
        wanted = list(file.outputs)
        if cpu_part is not None:
            wanted += cpu_part.inputs + cpu_part.outputs
            cpu_part = for_tflm(cpu_part)
        taps = [tensor for tensor in dict.fromkeys(wanted) if tensor not in file.inputs]
        tapped = replace(file, outputs=taps or file.outputs)

        values = []
        is_reference = False
        try:
            session = open_tflite(name, to_bytes(tapped), channels_last)
            is_reference = session.runtime == TFLM
            for sample in samples:
                feeds = session.stored_inputs(fed_as(session.input_shapes, sample))
                outputs = session.run_stored(feeds)
                values.append(dict(zip(file.inputs + taps, feeds + outputs, strict=False)))
        except (MissingKernelError, RunError):  # The verdict says so. The kernels can still be asked to prepare.
            values = []
        return cls(name, cpu_part, _all_on_the_cpu(file), values, is_reference)

    def jobs(self) -> list[TflmJob]:
        return [TflmJob.of(file, self._arrays(file.inputs)) for file in self._files()]

    def judgement(self, results: Sequence[TflmResult]) -> Judgement | None:
        """Raises NoKernelError if an operator on the CPU has failed. One of the NPU's may, as it never runs there."""
        judgement = None
        for file, result in zip(self._files(), results, strict=True):
            is_cpu_part = file is self.cpu_part
            if is_cpu_part and result.outputs is None:
                raise self._refusal(file, result)
            if not result.outputs:
                continue
            # A difference in floats that is barely over a whole step does not count as another.
            steps = math.ceil(steps_apart(result.outputs, self._arrays(file.outputs), file) - 0.01)
            what = "the operators on the CPU" if is_cpu_part else "the whole file"
            if is_cpu_part and steps > MOST_STEPS:
                reason = f"On {TFLM}, {what} are up to {steps:,} steps of 8 bits from LiteRT. Please report it."
                return Judgement("doubtful", reason, "cpu")
            judgement = Judgement("good", f"{TFLM} runs {what}, {self._closeness(steps)}.", "cpu")
        return judgement

    def _files(self) -> list[Flatbuffer]:
        return [file for file in (self.cpu_part, self.whole) if file is not None]

    def _arrays(self, tensors: Sequence[Tensor]) -> Runs:
        runs = []
        for run in self.values:
            runs.append([run[tensor] for tensor in tensors])
        return runs

    def _closeness(self, steps: int) -> str:
        if self.is_reference:
            return "as LiteRT cannot"
        if steps == 0:
            return "as LiteRT does"
        if steps == 1:
            return "within 1 step of LiteRT"
        return f"within {steps:,} steps of LiteRT"

    def _refusal(self, part: Flatbuffer, result: TflmResult) -> NoKernelError:
        what = "an operator"
        index = result.failed_operator
        # The complaint does not say which subgraph its operator is in.
        if index is not None and index < len(part.operators) and not part.subgraphs:
            failed = part.operators[index]
            what = f'node "{failed.origin}" ({failed.code})'
        return NoKernelError(
            f"{what} of {self.name} stays on the CPU, and {TFLM} cannot run it: {result.complaint}",
            WRITE_IT_OTHERWISE,
        )


def _cpu_part(file: Flatbuffer, on_cpu: Collection[Operator]) -> Flatbuffer | None:
    """The operators on the CPU as a file of their own. A variable's operators all go together, wherever they run."""
    if not on_cpu:
        return None
    chosen = []
    read_elsewhere = set(file.outputs)
    for operator in file.operators:
        belongs = operator in on_cpu or operator.code in VARIABLE_OPERATORS
        if belongs and not is_users_own(operator):
            chosen.append(operator)
        else:
            read_elsewhere.update(operator.given_inputs)

    outputs = []
    for operator in chosen:
        for tensor in operator.outputs:
            if tensor in read_elsewhere and tensor.dtype != RESOURCE:
                outputs.append(tensor)
    if not outputs:
        return None
    return file.part(chosen, outputs)


def _all_on_the_cpu(file: Flatbuffer) -> Flatbuffer | None:
    """The file in a form that has a kernel for every operator, if there is one."""
    whole = for_tflm(file)
    for operator in whole.all_operators():
        if what_is_lacking(operator) or is_users_own(operator):
            return None
    return whole


def run_checks(checks: Sequence[TflmCheck], others: Sequence[TflmJob]) -> tuple[list[Judgement], list[TflmResult]]:
    """The judgements of the checks that ran anything, and the results of the `others`, all from one child process."""
    jobs = []
    job_counts = []
    for check in checks:
        own_jobs = check.jobs()
        jobs += own_jobs
        job_counts.append(len(own_jobs))
    results = run_on_tflm([*jobs, *others])

    judgements = []
    start = 0
    for check, count in zip(checks, job_counts, strict=True):
        judgement = check.judgement(results[start : start + count])
        start += count
        if judgement is not None:
            judgements.append(judgement)
    return judgements, results[start:]
