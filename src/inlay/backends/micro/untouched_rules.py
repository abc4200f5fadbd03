"""Why an operator that was passed through stays on the CPU. The compiler, where it is installed, may yet take it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from inlay.graph.values import PASSED_THROUGH
from inlay.results import Precision
from inlay.targets.rule import Rule
from inlay.tflite.objects import Operator
from inlay.tflite.state import VARIABLE_OPERATORS, has_state

# This says whether a chip's NPU runs an operator.
IsTaken = Callable[[Operator, Any], bool]


@dataclass(frozen=True)
class _Kind:
    """One kind of operator, with the name, the sentence and the advice of its rule."""

    name: str
    sentence: str
    advice: str
    includes: Callable[[Operator], bool]


_KINDS = [
    _Kind(
        "custom_operator",
        "A custom operator is passed through untouched, and runs in its own kernel.",
        "nothing, if its time on the CPU will do",
        includes=lambda operator: operator.is_custom,
    ),
    _Kind(
        "variable",
        "It keeps state in a variable, which this NPU does not hold.",
        "nothing, as it only copies",
        includes=lambda operator: operator.code in VARIABLE_OPERATORS,
    ),
    _Kind(
        "control_flow",
        "It calls other subgraphs, which are passed through untouched.",
        "unroll the loop, or fix the condition, before converting",
        includes=lambda operator: bool(operator.called_subgraphs),
    ),
    _Kind(
        "stateful_layer",
        "This NPU has no such layer with state.",
        "nothing, if its time on the CPU will do; else export it in steps, with its state as an input and an output",
        includes=has_state,
    ),
    _Kind(
        "passed_through",
        "Inlay has no rule that gives this operator, in this form, to the NPU, and passes it through untouched.",
        "write it with supported operators before converting, or accept the CPU's time",
        includes=lambda _operator: True,
    ),
]


def untouched_rules(is_taken: IsTaken | None = None) -> list[Rule]:
    """The first rule that an operator breaks explains it. Without `is_taken`, the NPU runs none of them."""
    return [_rule_for(kind, is_taken) for kind in _KINDS]


def _rule_for(kind: _Kind, is_taken: IsTaken | None) -> Rule:
    def test(node: ir.Node, target: Any, precision: Precision) -> str | None:
        operator = node.meta[PASSED_THROUGH]
        if not kind.includes(operator):
            return None
        if is_taken is not None and is_taken(operator, target):
            return None
        return f"it is {operator.code}"

    return Rule(kind.name, kind.sentence, kind.advice, test=test)
