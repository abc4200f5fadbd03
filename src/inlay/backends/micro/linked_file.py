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
    if not any(map(what_is_lacking, file.operators)):
        return file, int8_file.read_bytes()
    file = for_tflm(file)
    return file, to_bytes(file)


@dataclass(frozen=True)
class LinkedFile:
    file: Flatbuffer
    content: bytes
    placement: Placement
    compilers_estimate: GraphEstimate | None  # None if it is not compiled

    @classmethod
    def uncompiled(cls, int8_file: Path, by_rules: Placement) -> Self:
        return cls(*load_for_the_cpu(int8_file), by_rules, None)

    def with_cpu_part(self, int8_file: Path, layout: Int8Layout) -> tuple[Flatbuffer, set[Operator]]:
        """The int8 file, and those of its operators that stay on the CPU just as it has them."""
        source = load(int8_file)
        layout.name_origins(source)
        if self.compilers_estimate is None:
            nodes = {each.name for each in self.placement.fallbacks}
            return source, {each for each in source.operators if each.origin in nodes}
        left = left_on_the_cpu(self.file)
        compiles_subgraphs = any(each.is_for_an_npu for graph in self.file.subgraphs for each in graph.operators)
        on_cpu = (each for each in source.operators if each.label in left)
        return source, {each for each in on_cpu if not (compiles_subgraphs and each.called_subgraphs)}

    def arena_job(self) -> TflmJob:
        return TflmJob(allocatable(self.content), ample_arena(self.file))

    def estimate(self, allocated: TflmResult | None = None) -> GraphEstimate:
        """With the result of `arena_job`, the arena is measured, unless a kernel of the user's may ask for more."""
        used = allocated.arena_bytes if allocated and not any(map(is_users_own, self.file.all_operators())) else None
        arena = used and used + npu_kernels_share(self.file)
        return with_sizes(self.compilers_estimate or NO_ESTIMATE, self.file, len(self.content), arena)
