"""Which nodes a chip's NPU takes, and why not the others."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from inlay.graph.infer import working_on
from inlay.results import Precision
from inlay.targets.rules import ethos_u, hexagon, neutron_new, neutron_old, tflite_forms
from inlay.targets.rules.rule import Objection, Rule, rules_in
from inlay.targets.spec import Chip, Hexagon, Neutron

__all__ = ["RULE_SETS", "Objection", "Rule", "most_axes", "objections"]

# Each has its gates, and its other rules.
RULE_SETS: dict[str, tuple[Sequence[Rule], Sequence[Rule]]] = {
    "Hexagon": (hexagon.GATES, hexagon.RULES),
    "Neutron, new flow": (tflite_forms.GATES, neutron_new.RULES),
    "Neutron, old flow": (tflite_forms.GATES, neutron_old.RULES),
    "Ethos-U": (tflite_forms.GATES, rules_in(ethos_u)),
}


def objections(node: ir.Node, target: Chip, precision: Precision) -> list[Objection]:
    """Every rule that the node breaks. One that fails a gate is asked no more, as the others could not judge it."""
    rule_set = _rule_set(target)
    with working_on(node):
        for gate in _gates_for(rule_set, node.op_type):
            if seen := gate.test(node, target, precision):
                return [Objection(gate, seen)]
        broken = ((each, each.test(node, target, precision)) for each in _rules_for(rule_set, node.op_type))
        return [Objection(each, seen) for each, seen in broken if seen]


def most_axes(target: Chip) -> int:
    return hexagon.MOST_AXES if isinstance(target, Hexagon) else tflite_forms.MOST_AXES


def _rule_set(target: Chip) -> str:
    if isinstance(target, Neutron):
        return f"Neutron, {'new' if target.has_new_flow else 'old'} flow"
    return "Hexagon" if isinstance(target, Hexagon) else "Ethos-U"


@functools.cache
def _gates_for(rule_set: str, op_type: str) -> list[Rule]:
    return [each for each in RULE_SETS[rule_set][0] if not each.operators or op_type in each.operators]


@functools.cache
def _rules_for(rule_set: str, op_type: str) -> list[Rule]:
    return [each for each in RULE_SETS[rule_set][1] if not each.operators or op_type in each.operators]
