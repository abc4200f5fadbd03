"""Find the nodes that the compiler will not take, even when all that it gives is a code."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from inlay import progress
from inlay.backends.qnn.compile import compiler_options
from inlay.backends.qnn.jobs import Outcome, Trial
from inlay.backends.qnn.trial import try_graphs
from inlay.errors import explain_os_errors
from inlay.graph.store import WeightStore
from inlay.graph.values import name_of
from inlay.pipeline.network.htp_plans import HtpPlan
from inlay.quantize.lowering import OWNER

MOST_ROUNDS = 12


def learn_refusals(plan: HtpPlan) -> list[ir.Node]:
    """Ask about each NPU stage, and decide again without what it refuses. Returns those nodes."""
    found: dict[ir.Node, str] = {}
    with progress.step("ask the compiler about each node"):
        for stage in plan.stages():
            if stage.on_npu:
                found |= _culprits(plan, stage.nodes)
    precisions = plan.precisions()
    plan.refusals |= {(name_of(node), precisions[name_of(node)]): words for node, words in found.items()}
    plan.decide()
    return list(found)


def _culprits(plan: HtpPlan, nodes: Sequence[ir.Node]) -> dict[ir.Node, str]:
    outcome, refused = _try(plan, nodes)
    if refused or not (outcome.error or outcome.refused):
        return refused
    compiles, fails = 0, len(nodes)  # lengths of beginnings of the stage
    while fails - compiles > 1:
        middle = (compiles + fails) // 2
        shorter, _ = _try(plan, nodes[:middle])
        if shorter.error or shorter.refused:
            fails, outcome = middle, shorter
        else:
            compiles = middle
    code = re.search(r"[Cc]ode: \d+|crashed.*", outcome.error or "")
    words = code[0].lower() if code else (outcome.error or "a part of it is refused")[-120:]
    return {nodes[fails - 1]: f"the graph compiles up to this node, and fails with it ({words})"}


def _try(plan: HtpPlan, nodes: Sequence[ir.Node]) -> tuple[Outcome, dict[ir.Node, str]]:
    model = plan.quantized(nodes, "trial")
    with (
        explain_os_errors(tempfile.gettempdir()),
        tempfile.TemporaryDirectory(prefix="inlay-", ignore_cleanup_errors=True) as scratch,
    ):
        WeightStore(Path(scratch, "trial.data")).take_weights(model.graph)
        ir.save(model, Path(scratch, "trial.onnx"))
        (outcome,) = try_graphs([Trial(graph="trial.onnx")], compiler_options("npu", plan.target), Path(scratch))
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
