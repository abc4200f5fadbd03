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
        name = equivalent_form(suspect.op_type)
        if name and not suspect.meta.get(_REWRITTEN):
            # The same operator at the same sizes is compiled alike, and each search for one is slow.
            alike = [
                each for each in plan.graph if _signature(each) == _signature(suspect) and not each.meta.get(_REWRITTEN)
            ]
            what = f"{suspect.op_type} at that size"
            changes = [change for each in alike if (change := plan.history.attempt(name, repair(name), each))]
            for added in (each for change in changes for each in change.added):
                added.meta[_REWRITTEN] = True
            if changes:
                fuse_and_repair(plan.graph, plan.rules, plan.requests, plan.history, rounds=1)
                plan.decide()
                return f"{fault}, so each {what} is written with other operators."
    rule = Rule("emulator", "The vendor's emulator computes it wrongly.", "please report it")
    plan.rule_out({node: Objection(rule, "")})
    precision = plan.precisions().get(name_of(node))
    return f"{fault}, so it runs {f'at {precision}' if precision else 'on the CPU'}."


def _chain_ending_in(node: ir.Node) -> list[ir.Node]:
    """The node and those shortly before it, the nearest first."""
    chain = last = [node]
    for _ in range(_CHAIN - 1):
        last = [maker for each in last for value in operands(each) if (maker := value.producer())]
        chain = [*chain, *last]
    return list(dict.fromkeys(chain))


def _signature(node: ir.Node) -> tuple[str, list[str]]:
    return node.op_type, [str(value.shape) for value in operands(node)]
