"""What has been decided about one rewritten component: each node's place and precision, and each tensor's range."""

import copy
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, get_args

import numpy as np
import onnx_ir as ir

from inlay.component import Component
from inlay.errors import InputError
from inlay.graph.operators import multiply_adds
from inlay.graph.ranges import Range
from inlay.graph.values import dims, is_float, is_static, name_of, node_outputs, origin
from inlay.load.samples.dataset import Sample, Samples
from inlay.place.stages import Stage, split_into_stages
from inlay.place.verdicts import Decision, PrecisionRequests, decide_all, nodes_on_npu
from inlay.results import NodeVerdict, Precision
from inlay.rewrite.driver import History
from inlay.targets.rule import Effect, Objection, Rule, RuleSet

MOST_COMPILER_ROUNDS = 12
# These are the multiply-adds and the samples that a build affords to judge itself, which takes about a minute.
ON_THE_CPU = 1e11, range(4, 33)
# Samples and their results stay in memory, so large ones are costly even with little work.
_WORK_AN_ELEMENT_HELD = 500


@dataclass(eq=False)
class Plan:
    component: Component
    rules: RuleSet
    requests: PrecisionRequests
    history: History
    ranges: dict[str, Range] = field(default_factory=dict)
    # At 8 bits these take the place of the tensors' whole ranges.
    clipped_ranges: dict[str, Range] = field(default_factory=dict)
    # These ranges get no headroom, so their tensors may saturate.
    exact_ranges: dict[str, Range] = field(default_factory=dict)
    # These are the precisions that `auto` chose, by the name of the node.
    widths: dict[str, Precision] = field(default_factory=dict)
    # These rule out a precision for a node, beyond what the target's rules say.
    refusals: dict[tuple[str, Precision], Objection] = field(default_factory=dict)
    decisions: dict[ir.Node, Decision] = field(default_factory=dict)

    @property
    def graph(self) -> ir.Graph:
        return self.component.model.graph

    def with_own_graph(self) -> Self:
        """A copy that can be rewritten and calibrated by itself."""
        component = replace(self.component, model=self.component.model.clone())
        plan = replace(self, component=component, history=copy.deepcopy(self.history), refusals=dict(self.refusals))
        plan.decide()
        return plan

    def become(self, other: Self) -> None:
        """Take over all that a copy has decided, and its graph."""
        component = self.component
        component.model = other.component.model
        vars(self).update(vars(other), component=component)

    def ranges_for(self, bits: int) -> dict[str, Range]:
        """What activations of this width hold of each tensor."""
        if bits == 8:
            return self.ranges | self.clipped_ranges
        return self.ranges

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
        for node, objection in objections.items():
            name = name_of(node)
            self.refusals[name, precisions[name]] = objection
        self.decide()

    def keep_on_the_cpu(self, nodes: Iterable[ir.Node], objection: Objection) -> None:
        """Rule out every precision for these nodes. That takes effect at the next call of `decide`."""
        for node in nodes:
            for precision in get_args(Precision):
                self.refusals[name_of(node), precision] = objection

    def precisions(self) -> dict[str, Precision]:
        """The precision of each node that runs on the NPU: the one that `auto` chose, or else its highest."""
        precisions = {}
        for node, decision in self.decisions.items():
            if not decision.precisions:
                continue
            name = name_of(node)
            chosen = self.widths.get(name)
            if chosen is None or (name, chosen) in self.refusals or name in self.requests.pinned:
                chosen = decision.precisions[-1]
            precisions[name] = chosen
        return precisions

    def stages(self) -> list[Stage]:
        return split_into_stages(self.graph, nodes_on_npu(self.decisions), self.component.cut_at)

    def fallbacks(self, effect: Effect | None = None) -> list[NodeVerdict]:
        """A verdict for each of the user's nodes that stays on the CPU, wholly or in part.

        With an `effect`, only the nodes that break a rule with that effect are listed.
        """
        verdicts: dict[str, NodeVerdict] = {}
        for node, decision in self.decisions.items():
            effects = {objection.rule.effect for objection in decision.objections}
            if not effects or (effect is not None and effect not in effects):
                continue
            name = origin(node)
            if name not in verdicts:
                verdicts[name] = decision.verdict(node, self.component.operators.get(name))
        return list(verdicts.values())

    def refuse_unwritable(self) -> None:
        """Stop at a node that the compiler's file format cannot hold, even for the CPU."""
        unwritable = self.fallbacks("unwritable")
        if not unwritable:
            return
        first, *others = unwritable
        cause = (
            f'node "{first.name}" ({first.op}) of {self.component.file_name} cannot be written as '
            f"{self.rules.file_format}. {first.reason}"
        )
        if others:
            cause += f" `inlay check` names {len(others):,} more."
        raise InputError(cause, f"{first.advice}; [cut] in a --recipe ends the model before it")

    def assume_ranges(self) -> None:
        """Give a range to every float tensor that has none.

        For placement any range will do, but these differ as real ones do: a compiler keeps one copy of equal tables
        of scales, and would understate the size.
        """
        random = np.random.default_rng(0)
        assumed = {}
        for value in (*self.graph.inputs, *node_outputs(self.graph)):
            if is_float(value):
                low = random.uniform(-5, -3)
                high = random.uniform(3, 5)
                assumed[name_of(value)] = Range(low, high)
        self.ranges = assumed | self.ranges

    def affordable_samples(self, samples: Samples, most_multiply_adds: float, counts: range) -> list[Sample]:
        """As many samples as that much work allows, within `counts`, spread over the data unless state links them."""
        held_elements = 0
        for value in (*self.graph.inputs, *self.graph.outputs):
            if is_static(value):
                held_elements += math.prod(dims(value))
        arithmetic = sum(multiply_adds(node) for node in self.graph)
        work_per_sample = max(arithmetic, _WORK_AN_ELEMENT_HELD * held_elements, 1)

        count = max(int(most_multiply_adds / work_per_sample), counts[0])
        count = min(count, counts[-1], samples.count)
        if self.component.state:
            stride = 1
        else:
            stride = samples.count // count
        return list(itertools.islice(samples, 0, stride * count, stride))
