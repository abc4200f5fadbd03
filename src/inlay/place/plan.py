"""What has been decided about one rewritten component: each node's place and precision, and each tensor's range."""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
import onnx_ir as ir

from inlay.errors import InputError
from inlay.graph.encodings import Range
from inlay.graph.operators import multiply_adds
from inlay.graph.values import dims, is_float, is_static, name_of, origin
from inlay.load.samples.dataset import Sample, Samples
from inlay.place.stages import Stage, split_into_stages
from inlay.place.verdicts import Decision, PrecisionRequests, decide_all
from inlay.program import Component
from inlay.results import NodeVerdict, Precision
from inlay.rewrite.driver import History
from inlay.targets.rule import Effect, Objection, Rule, RuleSet

MOST_COMPILER_ROUNDS = 12
# The multiply-adds and the samples that a build affords to judge itself: about a minute.
ON_THE_CPU = 1e11, range(4, 33)
_WORK_AN_ELEMENT_HELD = 500  # Samples and their results stay in memory, so large ones are costly with little work too.


@dataclass(eq=False)
class Plan:
    component: Component
    rules: RuleSet
    requests: PrecisionRequests
    history: History
    ranges: dict[str, Range] = field(default_factory=dict)
    exact_ranges: dict[str, Range] = field(default_factory=dict)  # that get no headroom, and may saturate
    widths: dict[str, Precision] = field(default_factory=dict)  # what `auto` chose, by node
    refusals: dict[tuple[str, Precision], Objection] = field(default_factory=dict)
    decisions: dict[ir.Node, Decision] = field(default_factory=dict)

    @property
    def graph(self) -> ir.Graph:
        return self.component.model.graph

    def decide(self) -> None:
        self.decisions = decide_all(self.graph, self.rules, self.requests, self.refusals)

    def learn(self, refused: Mapping[ir.Node, str]) -> list[ir.Node]:
        """Decide again, knowing that the compiler refused these nodes, with these words. Returns the nodes."""
        rule = Rule("compiler", f"{self.rules.compiler} does not take it, though no rule says so.", "please report it")
        if refused:
            self.rule_out({node: Objection(rule, words) for node, words in refused.items()})
        return list(refused)

    def rule_out(self, objections: Mapping[ir.Node, Objection]) -> None:
        """Decide again, without the precision that each of these nodes has now."""
        precisions = self.precisions()
        self.refusals |= {(name_of(node), precisions[name_of(node)]): each for node, each in objections.items()}
        self.decide()

    def keep_on_the_cpu(self, nodes: Iterable[ir.Node], objection: Objection) -> None:
        """From the next decision on."""
        self.refusals |= {(name_of(node), each): objection for node in nodes for each in get_args(Precision)}

    def precisions(self) -> dict[str, Precision]:
        """The precision of each node that runs on the NPU."""
        precisions = {}
        for node, decision in self.decisions.items():
            if decision.precisions:
                name = name_of(node)
                chosen = self.widths.get(name)
                holds = chosen and (name, chosen) not in self.refusals and name not in self.requests.pinned
                precisions[name] = chosen if chosen and holds else decision.precisions[-1]
        return precisions

    def stages(self) -> list[Stage]:
        on_npu = {node for node, decision in self.decisions.items() if decision.precisions}
        return split_into_stages(self.graph, on_npu, self.component.cut_at)

    def fallbacks(self, effect: Effect | None = None) -> list[NodeVerdict]:
        """A verdict for each of the user's nodes that stays on the CPU, wholly or in part, or has a rule's `effect`."""
        found: dict[str, NodeVerdict] = {}
        for node, decision in self.decisions.items():
            if any(effect in (None, each.rule.effect) for each in decision.objections):
                found.setdefault(origin(node), decision.verdict(node, self.component.operators.get(origin(node))))
        return list(found.values())

    def refuse_unwritable(self) -> None:
        """Stop at a node that the compiler's file format cannot hold, even for the CPU."""
        if found := self.fallbacks("unwritable"):
            first, *others = found
            raise InputError(
                f'node "{first.name}" ({first.op}) of {self.component.file_name} cannot be written as '
                f"{self.rules.file_format}. {first.reason}"
                + f" `inlay check` names {len(others):,} more."
                * bool(others),
                f"{first.advice}; [cut] in a --recipe ends the model before it",
            )

    def assume_ranges(self) -> None:
        """Give every tensor a range. For placement any will do, but they differ as real ones do: a compiler keeps one
        copy of equal tables of scales, and would understate the size."""
        floats = filter(is_float, (*self.graph.inputs, *(value for node in self.graph for value in node.outputs)))
        random = np.random.default_rng(0)
        self.ranges = {
            name_of(each): Range(*random.uniform((-5, 3), (-3, 5)).tolist()) for each in floats
        } | self.ranges

    def affordable_samples(self, samples: Samples, most_multiply_adds: float, counts: range) -> list[Sample]:
        """As many samples as that much work allows, within `counts`, spread over the data unless state links them."""
        held = sum(math.prod(dims(value)) for value in (*self.graph.inputs, *self.graph.outputs) if is_static(value))
        work = max(sum(map(multiply_adds, self.graph)), _WORK_AN_ELEMENT_HELD * held, 1)
        count = min(max(int(most_multiply_adds / work), counts[0]), counts[-1], samples.count)
        stride = 1 if self.component.state else samples.count // count
        return list(itertools.islice(samples, 0, stride * count, stride))
