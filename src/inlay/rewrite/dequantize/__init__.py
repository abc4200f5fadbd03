"""Bring a model that another tool has quantized to one form: float operators, between QDQ pairs where it has scales."""

import onnx_ir as ir

from inlay.rewrite.dequantize import dynamic, moved_integers, operator_form, packed_weights
from inlay.rewrite.editor import Rewrite, apply

# This key of a graph's `meta` is set if the file rounded activations to scales that it found anew in each run.
ROUNDED_AT_RUN_TIME = "rounded_at_run_time"

_STATIC: dict[str, Rewrite] = operator_form.REWRITES | moved_integers.REWRITES | packed_weights.REWRITES


def dequantize(node: ir.Node) -> bool:
    """Rewrite the node, if it computes in integers or ends such a computation. Returns whether it is gone."""
    graph = node.graph
    assert graph is not None
    if node.op_type in dynamic.REWRITES:
        rewrite = dynamic.REWRITES[node.op_type]
        rounds = True
    elif node.op_type in _STATIC:
        rewrite = _STATIC[node.op_type]
        rounds = packed_weights.rounds_its_input(node)
    else:
        return False
    if apply(rewrite, node) is None:
        return False
    if rounds:
        graph.meta[ROUNDED_AT_RUN_TIME] = True
    return True
