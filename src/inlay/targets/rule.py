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

# An effect is what happens to a node that breaks a rule.
#   refused:    The compiler leaves it to the CPU.
#   fails:      The compiler fails the whole graph, with a bare code.
#   wrong:      The compiler takes it, and it may be computed wrongly.
#   slow:       The compiler takes it in a poorer form than it could, so it is still on the NPU.
#   unwritable: It cannot be put in the compiler's file format at all, even for the CPU.
Effect = Literal["refused", "fails", "wrong", "slow", "unwritable"]
# A test reads its family's spec. It returns what it saw, with the node's real numbers, or None if all is in order.
Test = Callable[[ir.Node, Any, Precision], str | None]


@dataclass(frozen=True)
class Rule:
    name: str
    sentence: str
    advice: str
    effect: Effect = "refused"
    # A repair is named by its file in `inlay.rewrite.lower`.
    repair: str | None = None
    # A rule that lists no operators is for all of them.
    operators: frozenset[str] = frozenset()
    test: Test = lambda _node, _target, _precision: None

    def is_for(self, op_type: str) -> bool:
        return not self.operators or op_type in self.operators


@dataclass(frozen=True)
class Objection:
    rule: Rule
    seen: str

    def __str__(self) -> str:
        if not self.seen:
            return self.rule.sentence
        return f"{self.rule.sentence} Here {self.seen}."


@dataclass(frozen=True)
class RuleSet:
    """Which nodes one chip's NPU takes, and why not the others."""

    chip: Chip
    # A node that breaks one of the gates is asked no more, as the other rules could not judge it.
    gates: Sequence[Rule]
    rules: Sequence[Rule]
    most_axes: int
    # This is the compiler's name, as a sentence has it.
    compiler: str
    # The compiler reads files of this format.
    file_format: str = "ONNX"
    # The repairs pad channels to a multiple of this.
    channel_multiple: int = 1
    # If the compiler can be given an opaque node, these are the only rules for one.
    passed_through: Sequence[Rule] | None = None
    _by_operator: dict[str, tuple[list[Rule], list[Rule]]] = field(default_factory=dict, init=False)

    def objections(self, node: ir.Node, precision: Precision) -> list[Objection]:
        """Every rule that the node breaks at this precision."""
        if self.passed_through is not None and is_passed_through(node):
            return self._broken(self.passed_through, node, precision)[:1]
        gates, rules = self._gates_and_rules_for(node.op_type)
        with working_on(node):
            for gate in gates:
                seen = gate.test(node, self.chip, precision)
                if seen:
                    return [Objection(gate, seen)]
            return self._broken(rules, node, precision)

    def _broken(self, rules: Sequence[Rule], node: ir.Node, precision: Precision) -> list[Objection]:
        objections = []
        for rule in rules:
            seen = rule.test(node, self.chip, precision)
            if seen:
                objections.append(Objection(rule, seen))
        return objections

    def _gates_and_rules_for(self, op_type: str) -> tuple[list[Rule], list[Rule]]:
        if op_type not in self._by_operator:
            gates = [gate for gate in self.gates if gate.is_for(op_type)]
            rules = [rule for rule in self.rules if rule.is_for(op_type)]
            self._by_operator[op_type] = gates, rules
        return self._by_operator[op_type]


def rule(
    operators: str | Iterable[str], sentence: str, advice: str, *, effect: Effect = "refused", repair: str | None = None
) -> Callable[[Test], Rule]:
    """A decorator that makes a rule of a test, under the test's name. `operators` may be names between spaces."""
    if isinstance(operators, str):
        operators = operators.split()
    listed = frozenset(operators)

    def as_rule(test: Test) -> Rule:
        return Rule(test.__name__, sentence, advice, effect, repair, listed, test)

    return as_rule


def rules_in(*modules: ModuleType) -> list[Rule]:
    """The rules that these modules define, in order."""
    rules = []
    for module in modules:
        for member in vars(module).values():
            if isinstance(member, Rule):
                rules.append(member)
    return rules
