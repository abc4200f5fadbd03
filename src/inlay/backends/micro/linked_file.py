"""The file that firmware links: the compiler's output, or without a compiler the int8 file, all for the CPU."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from inlay.backends.micro.compiled_file import NO_ESTIMATE, left_on_the_cpu, with_sizes
from inlay.backends.micro.loader import Int8Layout
from inlay.backends.micro.tflm_runs import TflmJob, TflmResult
from inlay.results import GraphEstimate, Placement
from inlay.tflite.arena import allocatable, ample_arena, npu_kernels_share
from inlay.tflite.flatbuffer import load, to_bytes
from inlay.tflite.for_tflm import for_tflm
from inlay.tflite.objects import Flatbuffer, Operator
from inlay.tflite.tflm_kernels import is_users_own, what_is_lacking


def load_for_the_cpu(int8_file: Path) -> tuple[Flatbuffer, bytes]:
    """The int8 file with every operator in a form that firmware has, also those that were meant for the NPU."""
    file = load(int8_file)
    if not any(what_is_lacking(operator) for operator in file.operators):
        return file, int8_file.read_bytes()
    file = for_tflm(file)
    return file, to_bytes(file)


@dataclass(frozen=True)
class LinkedFile:
    file: Flatbuffer
    content: bytes
    placement: Placement
    # This is None if the file is not compiled.
    compilers_estimate: GraphEstimate | None

    @classmethod
    def uncompiled(cls, int8_file: Path, by_rules: Placement) -> Self:
        file, content = load_for_the_cpu(int8_file)
        return cls(file, content, by_rules, None)

    def with_cpu_part(self, int8_file: Path, layout: Int8Layout) -> tuple[Flatbuffer, set[Operator]]:
        """The int8 file, and those of its operators that stay on the CPU just as it has them."""
        source = load(int8_file)
        layout.name_origins(source)
        if self.compilers_estimate is None:
            names = {verdict.name for verdict in self.placement.fallbacks}
            return source, {operator for operator in source.operators if operator.origin in names}

        labels = left_on_the_cpu(self.file)
        has_compiled_subgraphs = self._has_compiled_subgraphs()
        on_cpu = set()
        for operator in source.operators:
            if operator.called_subgraphs and has_compiled_subgraphs:
                continue
            if operator.label in labels:
                on_cpu.add(operator)
        return source, on_cpu

    def _has_compiled_subgraphs(self) -> bool:
        for graph in self.file.subgraphs:
            for operator in graph.operators:
                if operator.is_for_an_npu:
                    return True
        return False

    def arena_job(self) -> TflmJob:
        return TflmJob(allocatable(self.content), ample_arena(self.file))

    def estimate(self, allocated: TflmResult | None = None) -> GraphEstimate:
        """With the result of `arena_job`, the arena is measured, unless a kernel of the user's may ask for more."""
        measured_arena = None
        has_users_kernels = any(is_users_own(operator) for operator in self.file.all_operators())
        if allocated is not None and allocated.arena_bytes is not None and not has_users_kernels:
            measured_arena = allocated.arena_bytes + npu_kernels_share(self.file)
        return with_sizes(self.compilers_estimate or NO_ESTIMATE, self.file, len(self.content), measured_arena)
