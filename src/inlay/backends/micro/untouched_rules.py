"""Why an operator that was passed through stays on the CPU. The compiler, where it is installed, may yet take it."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from inlay.graph.values import PASSED_THROUGH
from inlay.results import Precision
from inlay.targets.rule import Rule
from inlay.tflite.objects import Operator
from inlay.tflite.state import VARIABLE_OPERATORS, has_state

_KINDS: list[tuple[str, str, str, Callable[[Operator], bool]]] = [
    (
        "custom_operator",
        "A custom operator is passed through untouched, and runs in its own kernel.",
        "nothing, if its time on the CPU will do",
        lambda operator: operator.is_custom,
    ),
    (
        "variable",
        "It keeps state in a variable, which this NPU does not hold.",
        "nothing, as it only copies",
        lambda operator: operator.code in VARIABLE_OPERATORS,
    ),
    (
        "control_flow",
        "It calls other subgraphs, which are passed through untouched.",
        "unroll the loop, or fix the condition, before converting",
        lambda operator: bool(operator.called_subgraphs),
    ),
    (
        "stateful_layer",
        "This NPU has no such layer with state.",
        "nothing, if its time on the CPU will do; else export it in steps, with its state as an input and an output",
        has_state,
    ),
    (
        "passed_through",
        "Inlay has no rule that gives this operator, in this form, to the NPU, and passes it through untouched.",
        "write it with supported operators before converting, or accept the CPU's time",
        lambda _operator: True,
    ),
]


def untouched_rules(is_taken: Callable[[Operator, Any], bool] = lambda _operator, _chip: False) -> list[Rule]:
    """`is_taken` says which of them the NPU runs. The first rule that an operator breaks explains it."""

    def rule(name: str, sentence: str, advice: str, applies: Callable[[Operator], bool]) -> Rule:
        def test(node: ir.Node, target: Any, precision: Precision) -> str | None:
            operator = node.meta[PASSED_THROUGH]
            return f"it is {operator.code}" if applies(operator) and not is_taken(operator, target) else None

        return Rule(name, sentence, advice, test=test)

    return [rule(*kind) for kind in _KINDS]
