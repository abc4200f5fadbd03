"""Get a node right that the emulator computes wrongly: in another form, else at another precision, else on the CPU."""

import onnx_ir as ir

from inlay.graph.values import name_of, operands, origin
from inlay.place.plan import Plan
from inlay.rewrite.driver import fuse_and_repair, repair
from inlay.targets.gates import equivalent_form
from inlay.targets.rule import Objection, Rule

_REWRITTEN = "rewritten_for_the_emulator"
# A fault may lie in how the compiler fuses a chain, and then shows only with its last node.
_CHAIN = 4


def repair_miscomputed(plan: Plan, node: ir.Node) -> str:
    """Take the next step for this node, and say what it was. Ranges must be measured again afterwards."""
    fault = f'The emulator computes "{origin(node)}" ({node.op_type}) wrongly'
    for suspect in _chain_ending_in(node):
        if _rewrite_all_like(plan, suspect):
            fuse_and_repair(plan.graph, plan.rules, plan.requests, plan.history, rounds=1)
            plan.decide()
            return f"{fault}, so each {suspect.op_type} at that size is written with other operators."

    rule = Rule("emulator", "The vendor's emulator computes it wrongly.", "please report it")
    plan.rule_out({node: Objection(rule, "")})
    precision = plan.precisions().get(name_of(node))
    if precision is None:
        return f"{fault}, so it runs on the CPU."
    return f"{fault}, so it runs at {precision}."


def _rewrite_all_like(plan: Plan, suspect: ir.Node) -> bool:
    """Write the node with other operators, and every other of its kind. Returns whether any was rewritten.

    The same operator at the same sizes is compiled alike, and each search for a faulty node is slow.
    """
    repair_name = equivalent_form(suspect.op_type)
    if repair_name is None or suspect.meta.get(_REWRITTEN):
        return False
    signature = _signature(suspect)
    alike = [node for node in plan.graph if _signature(node) == signature and not node.meta.get(_REWRITTEN)]

    has_changed = False
    for node in alike:
        change = plan.history.attempt(repair_name, repair(repair_name), node)
        if change is None:
            continue
        has_changed = True
        for added in change.added:
            added.meta[_REWRITTEN] = True
    return has_changed


def _chain_ending_in(node: ir.Node) -> list[ir.Node]:
    """The node and those shortly before it, the nearest first."""
    chain = [node]
    level = [node]
    for _ in range(_CHAIN - 1):
        level = _producers(level)
        chain += level
    return list(dict.fromkeys(chain))


def _producers(nodes: list[ir.Node]) -> list[ir.Node]:
    producers = []
    for node in nodes:
        for value in operands(node):
            producer = value.producer()
            if producer is not None:
                producers.append(producer)
    return producers


def _signature(node: ir.Node) -> tuple[str, list[str]]:
    return node.op_type, [str(value.shape) for value in operands(node)]
