"""How much memory Qualcomm's compiler needs, and so how many can run at once."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx

from inlay import resources


def compiler_memory(weights: int, graphs: int) -> int:
    """The compiler's peak bytes, fitted to measurements. Every graph of a binary stays until the last is compiled."""
    return 300 * 2**20 + weights * (5 + 3 * graphs)


def weights_that_compile_in(memory: int, graphs: int) -> int:
    fixed = compiler_memory(0, graphs)
    bytes_a_weight = compiler_memory(1, graphs) - fixed
    return (memory - fixed) // bytes_a_weight


def compilers_at_once(jobs: Sequence[tuple[Path, int]]) -> int:
    """How many compilers this machine has room for. Each job is one of its graphs, and the number that it has."""
    if len(jobs) < 2:
        return 1
    peaks = [compiler_memory(_weights_in(graph), graph_count) for graph, graph_count in jobs]
    return resources.jobs_at_once(max(peaks))


def _weights_in(graph: Path) -> int:
    initializers = onnx.load(graph, load_external_data=False).graph.initializer
    return sum(math.prod(tensor.dims) for tensor in initializers)
