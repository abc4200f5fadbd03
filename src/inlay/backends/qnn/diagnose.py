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
from inlay.quantize.qdq import OWNER

_Ask = Callable[[Sequence[ir.Node]], tuple[JobOutcome, dict[ir.Node, str]]]


def refused_nodes(
    plan: Plan, quantized: Callable[[Sequence[ir.Node], str], ir.Model], chip: Hexagon
) -> dict[ir.Node, str]:
    """Ask the compiler about each NPU stage. Returns the nodes that it refuses, each with its words."""
    found: dict[ir.Node, str] = {}
    with progress.step("ask the compiler about each node"):
        for stage in plan.stages():
            if stage.on_npu:
                found |= _culprits(stage.nodes, lambda nodes: _try(quantized(nodes, "trial"), nodes, chip))
    return found


def miscomputed_node(
    plan: Plan, quantized: Callable[[Sequence[ir.Node], str], ir.Model], chip: Hexagon, sample: Sample
) -> ir.Node | None:
    """The first node with which a start of an NPU stage differs between the emulator and the CPU, by bisection."""
    tensors = dict(sample)

    def differs(nodes: Sequence[ir.Node]) -> bool:
        model = quantized(nodes, "trial")
        feeds = fed_as({name_of(value): dims(value) for value in model.graph.inputs}, tensors)
        with scratch_folder() as scratch:
            trial = trial_on("trial.onnx", [feeds], scratch / "sample")
            outcome = _compile(model, trial, chip, scratch)
            if outcome.error or outcome.refused:
                return False
            (emulated,) = outputs_of(trial)
            on_cpu = open_as_on_the_htp(scratch / trial.graph).run(feeds).values()
        exact = CpuModel(extract(nodes, "trial")).run(feeds).values()
        levels = (
            (sqnr_db(ours, true), sqnr_db(theirs, true))
            for ours, theirs, true in zip(emulated, on_cpu, exact, strict=True)
        )
        # Inside a model a small fault may still grow, so closeness to float is no excuse until it is far closer.
        return any(ours < min(theirs - MARGIN_DB, CLOSE_DB + 2 * MARGIN_DB) for ours, theirs in levels)

    with progress.step("find the node that the emulator gets wrong"):
        for stage in plan.stages():
            nodes = stage.nodes
            if stage.on_npu and differs(nodes):
                return nodes[bisect.bisect_left(range(1, len(nodes)), True, key=lambda count: differs(nodes[:count]))]
            tensors |= CpuModel(extract(nodes, "trial")).run(tensors)
    return None


def _compile(model: ir.Model, trial: Trial, chip: Hexagon, folder: Path) -> JobOutcome:
    WeightStore(folder / "trial.data").take_weights(model.graph)
    ir.save(model, folder / trial.graph)
    (outcome,) = try_graphs([trial], compiler_options("npu", chip), folder)
    return outcome


def _culprits(nodes: Sequence[ir.Node], ask: _Ask) -> dict[ir.Node, str]:
    """The nodes that the compiler names, or else the first with which a start of the stage fails, by bisection."""
    outcome, refused = ask(nodes)
    if refused or not (outcome.error or outcome.refused):
        return refused
    compiles, fails = 0, len(nodes)  # lengths of beginnings of the stage
    while fails - compiles > 1:
        middle = (compiles + fails) // 2
        shorter, _ = ask(nodes[:middle])
        if shorter.error or shorter.refused:
            fails = middle
            outcome = shorter
        else:
            compiles = middle
    code = re.search(r"[Cc]ode: \d+|crashed.*", outcome.error or "")
    words = code[0].lower() if code else (outcome.error or "a part of it is refused")[-120:]
    return {nodes[fails - 1]: f"the graph compiles up to this node, and fails with it ({words})"}


def _try(model: ir.Model, nodes: Sequence[ir.Node], chip: Hexagon) -> tuple[JobOutcome, dict[ir.Node, str]]:
    with scratch_folder() as scratch:
        outcome = _compile(model, Trial(graph="trial.onnx"), chip, scratch)
    # The quantizer's own nodes are refused with their neighbours, so they count only if no operator is.
    owners = {
        node.metadata_props.get(OWNER): outcome.refused[node.name]
        for node in model.graph
        if node.name in outcome.refused
    }
    for refused in (outcome.refused, owners):
        if named := {node: refused[name_of(node)] or "it gives no reason" for node in nodes if node.name in refused}:
            return outcome, {node: words.strip().rstrip(".") for node, words in named.items()}
    return outcome, {}
