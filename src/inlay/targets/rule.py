"""A rule is a small named predicate with a sentence. It places a node, explains it, and documents itself."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Literal

import onnx_ir as ir

from inlay.graph.infer import working_on
from inlay.graph.values import is_passed_through
from inlay.results import Precision
from inlay.targets.spec import Chip

# What happens to a node that breaks a rule: the compiler leaves it to the CPU, fails the whole graph with a bare code,
# takes it and may compute it wrongly, or takes it in a poorer form than it could. The last is still on the NPU.
# An "unwritable" one cannot be put in the compiler's file format at all, even for the CPU.
Effect = Literal["refused", "fails", "wrong", "slow", "unwritable"]
# It reads its family's spec, and returns what it saw, with the node's real numbers, or nothing if all is in order.
Test = Callable[[ir.Node, Any, Precision], str | None]


@dataclass(frozen=True)
class Rule:
    name: str
    sentence: str
    advice: str
    effect: Effect = "refused"
    repair: str | None = None  # a file of `inlay.rewrite.lower`
    operators: frozenset[str] = frozenset()  # empty for every operator
    test: Test = lambda _node, _target, _precision: None


@dataclass(frozen=True)
class Objection:
    rule: Rule
    seen: str

    def __str__(self) -> str:
        return f"{self.rule.sentence} Here {self.seen}." if self.seen else self.rule.sentence


@dataclass(frozen=True)
class RuleSet:
    """Which nodes one chip's NPU takes, and why not the others."""

    chip: Chip
    gates: Sequence[Rule]  # A node that breaks one of these is asked no more, as the other rules could not judge it.
    rules: Sequence[Rule]
    most_axes: int
    compiler: str  # its name in a sentence
    file_format: str = "ONNX"  # that the compiler reads
    channel_multiple: int = 1  # to which the repairs pad channels
    passed_through: Sequence[Rule] | None = None  # the only ones for an opaque node, if the compiler can be given one
    _by_operator: dict[str, list[list[Rule]]] = field(default_factory=dict, init=False)

    def objections(self, node: ir.Node, precision: Precision) -> list[Objection]:
        """Every rule that the node breaks at this precision."""
        if self.passed_through is not None and is_passed_through(node):
            found = ((each, each.test(node, self.chip, precision)) for each in self.passed_through)
            return [Objection(each, seen) for each, seen in found if seen][:1]
        if node.op_type not in self._by_operator:
            self._by_operator[node.op_type] = [
                [each for each in listed if not each.operators or node.op_type in each.operators]
                for listed in (self.gates, self.rules)
            ]
        gates, rules = self._by_operator[node.op_type]
        with working_on(node):
            for gate in gates:
                if seen := gate.test(node, self.chip, precision):
                    return [Objection(gate, seen)]
            return [Objection(each, seen) for each in rules if (seen := each.test(node, self.chip, precision))]


def rule(
    operators: str | Iterable[str], sentence: str, advice: str, *, effect: Effect = "refused", repair: str | None = None
) -> Callable[[Test], Rule]:
    listed = frozenset(operators.split() if isinstance(operators, str) else operators)
    return lambda test: Rule(test.__name__, sentence, advice, effect, repair, listed, test)


def rules_in(*modules: ModuleType) -> list[Rule]:
    return [each for module in modules for each in vars(module).values() if isinstance(each, Rule)]
