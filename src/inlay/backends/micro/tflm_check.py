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
Values = Sequence[dict[Tensor, Array]]  # of each run


@dataclass(frozen=True)
class TflmCheck:
    """The jobs for one file: its operators on the CPU, fed with what LiteRT computes for the NPU; and all of it."""

    name: str
    cpu_part: Flatbuffer | None
    whole: Flatbuffer | None  # None if there is no kernel for some operator of the NPU's, in any form
    values: Values
    is_reference: bool  # The values are TensorFlow Lite Micro's own, as LiteRT cannot run the file.

    @classmethod
    def prepare(
        cls,
        name: str,
        file: Flatbuffer,
        on_cpu: Collection[Operator],
        samples: Sequence[Sample],
        channels_last: Collection[str],
    ) -> "TflmCheck":
        part = _cpu_part(file, on_cpu)
        edges = (*file.outputs, *(part.inputs + part.outputs if part else ()))
        tapped = replace(file, outputs=[tensor for tensor in dict.fromkeys(edges) if tensor not in file.inputs])
        values = []
        is_reference = False
        try:
            session = open_tflite(name, to_bytes(tapped if tapped.outputs else file), channels_last)
            is_reference = session.runtime == TFLM
            for sample in samples:
                feeds = session.stored_inputs(fed_as(session.input_shapes, sample))
                values.append(dict(zip(file.inputs + tapped.outputs, feeds + session.run_stored(feeds), strict=False)))
        except (MissingKernelError, RunError):  # The verdict says so. The kernels can still be asked to prepare.
            values = []
        whole = for_tflm(file)
        is_runnable = not any(what_is_lacking(each) or is_users_own(each) for each in whole.all_operators())
        return cls(name, part and for_tflm(part), whole if is_runnable else None, values, is_reference)

    def jobs(self) -> list[TflmJob]:
        return [TflmJob.of(file, self._arrays(file.inputs)) for file in (self.cpu_part, self.whole) if file]

    def judgement(self, results: Sequence[TflmResult]) -> Judgement | None:
        """Raises NoKernelError if an operator on the CPU has failed. One of the NPU's may, as it never runs there."""
        found = None
        for file, result in zip(filter(None, (self.cpu_part, self.whole)), results, strict=True):
            if result.outputs is None and file is self.cpu_part:
                raise self._refusal(file, result)
            if result.outputs:
                what = "the operators on the CPU" if file is self.cpu_part else "the whole file"
                steps = math.ceil(steps_apart(result.outputs, self._arrays(file.outputs), file) - 0.01)
                if file is self.cpu_part and steps > MOST_STEPS:
                    reason = f"On {TFLM}, {what} are up to {steps:,} steps of 8 bits from LiteRT. Please report it."
                    return Judgement("doubtful", reason, "cpu")
                closeness = f"within {steps:,} step{'s' * (steps > 1)} of LiteRT" if steps else "as LiteRT does"
                closeness = "as LiteRT cannot" if self.is_reference else closeness
                found = Judgement("good", f"{TFLM} runs {what}, {closeness}.", "cpu")
        return found

    def _arrays(self, tensors: Sequence[Tensor]) -> Runs:
        return [[run[tensor] for tensor in tensors] for run in self.values]

    def _refusal(self, part: Flatbuffer, result: TflmResult) -> NoKernelError:
        index = result.failed_operator
        failed = part.operators[index : index + 1] if index is not None and not part.subgraphs else []
        what = f'node "{failed[0].origin}" ({failed[0].code})' if failed else "an operator"
        return NoKernelError(
            f"{what} of {self.name} stays on the CPU, and {TFLM} cannot run it: {result.complaint}",
            WRITE_IT_OTHERWISE,
        )


def _cpu_part(file: Flatbuffer, on_cpu: Collection[Operator]) -> Flatbuffer | None:
    """The operators on the CPU as a file of their own. A variable's all go together, wherever they run."""
    if not on_cpu:
        return None
    chosen = [each for each in file.operators if each in on_cpu or each.code in VARIABLE_OPERATORS]
    chosen = [each for each in chosen if not is_users_own(each)]
    inside = set(chosen)
    needed = {*file.outputs, *(tensor for each in file.operators if each not in inside for tensor in each.inputs)}
    outputs = [tensor for each in chosen for tensor in each.outputs if tensor in needed and tensor.dtype != RESOURCE]
    return file.part(chosen, outputs) if outputs else None


def run_checks(checks: Sequence[TflmCheck], others: Sequence[TflmJob]) -> tuple[list[Judgement], list[TflmResult]]:
    """The judgements of the checks that ran anything, and the results of the `others`, all from one child process."""
    jobs = [check.jobs() for check in checks]
    results = iter(run_on_tflm([*(job for each in jobs for job in each), *others]))
    judgements = [check.judgement([next(results) for _ in own]) for check, own in zip(checks, jobs, strict=True)]
    return [each for each in judgements if each], list(results)
