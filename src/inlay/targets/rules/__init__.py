"""Which nodes a chip's NPU takes, and why not the others."""

from __future__ import annotations

import functools

import onnx_ir as ir

from inlay.graph.infer import working_on
from inlay.results import Precision
from inlay.targets.rules import hexagon
from inlay.targets.rules.rule import Objection, Rule
from inlay.targets.spec import Target

__all__ = ["Objection", "Rule", "most_axes", "objections"]


def objections(node: ir.Node, target: Target, precision: Precision) -> list[Objection]:
    """Every rule that the node breaks. One that fails a gate is asked no more, as the others could not judge it."""
    with working_on(node):
        for gate in hexagon.GATES:
            applies = not gate.operators or node.op_type in gate.operators
            if applies and (seen := gate.test(node, target, precision)):
                return [Objection(gate, seen)]
        broken = ((each, each.test(node, target, precision)) for each in _rules_for(node.op_type))
        return [Objection(each, seen) for each, seen in broken if seen]


def most_axes(_target: Target) -> int:
    return hexagon.MOST_AXES


@functools.cache
def _rules_for(op_type: str) -> list[Rule]:
    return [each for each in hexagon.RULES if not each.operators or op_type in each.operators]
