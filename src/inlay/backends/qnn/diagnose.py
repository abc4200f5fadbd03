"""Find the nodes that the compiler will not take, even when all that it gives is a code."""

import re
from collections.abc import Callable, Sequence

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import Outcome, Trial
from inlay.backends.qnn.spec import Hexagon
from inlay.backends.qnn.trial import try_graphs
from inlay.files import scratch_folder
from inlay.graph.store import WeightStore
from inlay.graph.values import name_of
from inlay.place.plan import Plan
from inlay.quantize.qdq import OWNER

_Ask = Callable[[Sequence[ir.Node]], tuple[Outcome, dict[ir.Node, str]]]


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


def _try(model: ir.Model, nodes: Sequence[ir.Node], chip: Hexagon) -> tuple[Outcome, dict[ir.Node, str]]:
    with scratch_folder() as scratch:
        WeightStore(scratch / "trial.data").take_weights(model.graph)
        ir.save(model, scratch / "trial.onnx")
        (outcome,) = try_graphs([Trial(graph="trial.onnx")], compiler_options("npu", chip), scratch)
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
