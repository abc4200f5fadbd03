"""Find the nodes that the compiler will not take, even when all that it gives is a code, or that it gets wrong."""

import bisect
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import JobOutcome, Trial
from inlay.backends.qnn.reference import open_as_on_the_htp
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.trial import outputs_of, trial_on, try_graphs
from inlay.files import scratch_folder
from inlay.graph.closeness import sqnr_db
from inlay.graph.cpu import CpuModel
from inlay.graph.extract import extract
from inlay.graph.store import WeightStore
from inlay.graph.tensors import fed_as
from inlay.graph.values import dims, name_of
from inlay.load.samples.dataset import Sample
from inlay.place.plan import Plan
from inlay.quantize.compare import CLOSE_DB, MARGIN_DB
from inlay.quantize.judge import WRONG_DB
from inlay.quantize.qdq import OWNER

# It makes a quantized model of some nodes, under a name.
_Quantize = Callable[[Sequence[ir.Node], str], ir.Model]
# Inside a model a small fault may still grow, so closeness to float is no excuse until it is far closer.
_HARMLESS_DB = CLOSE_DB + 2 * MARGIN_DB
# A fault of a node's own shows again when only so many run, on exact inputs.
_NEARBY_NODES = 4


def refused_nodes(plan: Plan, quantized: _Quantize, chip: Hexagon) -> dict[ir.Node, str]:
    """Ask the compiler about each NPU stage. Returns the nodes that it refuses, each with its words."""
    found: dict[ir.Node, str] = {}
    with progress.step("ask the compiler about each node"):
        for stage in plan.stages():
            if stage.on_npu:
                found |= _refused_in_stage(stage.nodes, quantized, chip)
    return found


def miscomputed_node(plan: Plan, quantized: _Quantize, chip: Hexagon, sample: Sample) -> ir.Node | None:
    """The first node with which a start of an NPU stage differs between the emulator and the CPU, by bisection."""
    tensors = dict(sample)
    with progress.step("find the node that the emulator gets wrong"):
        for stage in plan.stages():
            if stage.on_npu and _emulator_differs(stage.nodes, quantized, chip, tensors):
                return _first_miscomputed(stage.nodes, quantized, chip, tensors)
            tensors |= CpuModel(extract(stage.nodes, "trial")).run(tensors)
    return None


def _first_miscomputed(
    nodes: Sequence[ir.Node], quantized: _Quantize, chip: Hexagon, tensors: Sample
) -> ir.Node | None:
    """All the nodes together are known to differ. None is to blame where small errors only add up along them."""

    def differs_up_to(last: int) -> bool:
        return _emulator_differs(nodes[: last + 1], quantized, chip, tensors)

    last = bisect.bisect_left(range(len(nodes) - 1), True, key=differs_up_to)
    first = last + 1 - _NEARBY_NODES
    if first <= 0 or _emulator_differs(nodes[: last + 1], quantized, chip, tensors, WRONG_DB):
        return nodes[last]
    exact = {**tensors, **CpuModel(extract(nodes[:first], "trial")).run(tensors)}
    if _emulator_differs(nodes[first : last + 1], quantized, chip, exact):
        return nodes[last]
    return None


def _emulator_differs(
    nodes: Sequence[ir.Node], quantized: _Quantize, chip: Hexagon, tensors: Sample, harmless_db: float = _HARMLESS_DB
) -> bool:
    """Whether the emulator is clearly further from float than the reference CPU is, for any result of the nodes."""
    model = quantized(nodes, "trial")
    input_shapes = {name_of(value): dims(value) for value in model.graph.inputs}
    feeds = fed_as(input_shapes, tensors)
    with scratch_folder() as scratch:
        trial = trial_on("trial.onnx", [feeds], scratch / "sample")
        if _compile(model, trial, chip, scratch).has_failed:
            return False
        (emulated,) = outputs_of(trial)
        on_cpu = open_as_on_the_htp(scratch / trial.graph).run(feeds).values()
    in_float = CpuModel(extract(nodes, "trial")).run(feeds).values()
    for emulated_output, cpu_output, float_output in zip(emulated, on_cpu, in_float, strict=True):
        emulated_db = sqnr_db(emulated_output, float_output)
        cpu_db = sqnr_db(cpu_output, float_output)
        if emulated_db < min(cpu_db - MARGIN_DB, harmless_db):
            return True
    return False


def _compile(model: ir.Model, trial: Trial, chip: Hexagon, folder: Path) -> JobOutcome:
    WeightStore(folder / "trial.data").take_weights(model.graph)
    ir.save(model, folder / trial.graph)
    (outcome,) = try_graphs([trial], compiler_options("npu", chip), folder)
    return outcome


def _refused_in_stage(nodes: Sequence[ir.Node], quantized: _Quantize, chip: Hexagon) -> dict[ir.Node, str]:
    """The nodes that the compiler names, or else the first with which a start of the stage fails, by bisection."""
    model = quantized(nodes, "trial")
    outcome = _try_to_compile(model, chip)
    if not outcome.has_failed:
        return {}
    refused = _named_refusals(outcome, model, nodes)
    if refused:
        return refused

    longest_compiling = 0
    shortest_failing = len(nodes)
    while shortest_failing - longest_compiling > 1:
        length = (longest_compiling + shortest_failing) // 2
        shorter = _try_to_compile(quantized(nodes[:length], "trial"), chip)
        if shorter.has_failed:
            shortest_failing = length
            outcome = shorter
        else:
            longest_compiling = length
    culprit = nodes[shortest_failing - 1]
    return {culprit: f"the graph compiles up to this node, and fails with it ({_short_cause(outcome)})"}


def _short_cause(outcome: JobOutcome) -> str:
    if not outcome.error:
        return "a part of it is refused"
    code = re.search(r"[Cc]ode: \d+|crashed.*", outcome.error)
    if code:
        return code[0].lower()
    return outcome.error[-120:]


def _try_to_compile(model: ir.Model, chip: Hexagon) -> JobOutcome:
    with scratch_folder() as scratch:
        return _compile(model, Trial(graph="trial.onnx"), chip, scratch)


def _named_refusals(outcome: JobOutcome, model: ir.Model, nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    """Those of the plan's `nodes` that the compiler refused in their quantized `model`, each with its words."""
    reasons = outcome.refused
    if not any(node.name in reasons for node in nodes):
        # The quantizer's own nodes are refused with their neighbours, so they count only if no operator is.
        reasons = {}
        for node in model.graph:
            if node.name in outcome.refused and OWNER in node.metadata_props:
                reasons[node.metadata_props[OWNER]] = outcome.refused[node.name]
    refused = {}
    for node in nodes:
        if node.name in reasons:
            words = reasons[name_of(node)] or "it gives no reason"
            refused[node] = words.strip().rstrip(".")
    return refused
