"""A network: graphs that are rewritten, placed and calibrated whole."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from inlay import progress, resources
from inlay.backends.loader import Loader
from inlay.backends.toolchain import Emulated, Toolchain
from inlay.bundle import layout
from inlay.bundle.manifest import Changes, StoredCandidate, StoredFallback, StoredModel, StoredRepairCost
from inlay.component import Component
from inlay.graph.values import dims, is_static, origin
from inlay.load.recipe import Recipe
from inlay.load.samples.dataset import Sample, made_up_sample
from inlay.place.plan import MOST_COMPILER_ROUNDS, Plan
from inlay.place.repair import repair_miscomputed
from inlay.place.verdicts import PrecisionRequests
from inlay.quantize.auto import Choice, choose_widths
from inlay.quantize.calibrate import calibrate
from inlay.quantize.equalization import equalize_channels
from inlay.quantize.originals import OriginalOutputs
from inlay.quantize.own_noise import allow_own_noise
from inlay.results import RepairCost
from inlay.rewrite.driver import rewrite_graph
from inlay.tasklib.networks.closing import ClosingCheck
from inlay.tasklib.program import Build, Model, ModelOutcome, WrittenModel
from inlay.verdicts import Judgement

_MOST_NAMED_NODES = 5
_NO_DATA = "With no --calibration data the model is fp16. With data, smaller and faster precisions are tried."


class Network(Model):
    """Its components may be one model at several shapes, or several models whose widths are chosen together."""

    def __init__(self, components: Sequence[Component], name: str = layout.ONLY_MODEL) -> None:
        """A network that stands beside another model needs a `name`, which its data files then have too."""
        super().__init__(name, components)
        self._plans: list[Plan] = []
        self._check: ClosingCheck | None = None
        self._originals = OriginalOutputs()
        self._choice = Choice()
        self._retries = 0

    def recipe(self, build: Build) -> Recipe:
        """The options that are meant for this network."""
        return build.program.recipe

    def judge_answers(self, loader: Loader) -> Judgement | None:
        """The verdict on components that give an answer only together. It stands for that on their outputs."""
        return None

    def close_enough_db(self) -> Mapping[str, float]:
        """By component, the SQNR at which the emulator is right whatever the reference CPU gets, if not the usual."""
        return {}

    def require_room(self, build: Build) -> None:
        """The memory is what the steps and a compiler need beyond the graphs themselves, fitted to measurements."""
        weights = _count_weights(self.components)
        memory = 300 * 2**20 + 8 * weights + 64 * _largest_activation(self.components)
        resources.require_memory(memory, "the build", "a smaller --shape")
        build.pending.require_space(2 * weights)

    def quantize(self, build: Build) -> None:
        recipe = self.recipe(build)
        toolchain = build.toolchain
        for component in self.components:
            if component.came_quantized:
                allow_own_noise(
                    component, component.samples or made_up_sample(component.inputs, component.typical_input)
                )
            requests = precision_requests(component, toolchain, recipe, has_data=component.samples is not None)
            with progress.step("rewrite"):
                plan = rewrite_and_place(component, toolchain, requests)
            plan.refuse_unwritable()
            self._plans.append(plan)

        equalize_channels(self._plans)

        def calibrate_and_round(plans: Sequence[Plan]) -> None:
            settle_ranges(plans, toolchain)
            toolchain.policy.fit_weights(plans)

        calibrate_and_round(self._plans)
        evaluator = toolchain.evaluator()
        if evaluator is not None:
            self._choice = choose_widths(self._plans, evaluator, self._originals, recipe.min_sqnr, calibrate_and_round)
            build.program.warnings += self._choice.warnings
        if recipe.precision == "auto" and any(plan.requests.default == ("fp16",) for plan in self._plans):
            build.program.warnings.append(_NO_DATA)

    def write(self, build: Build) -> WrittenModel:
        files = layout.data_files(self.name)
        with progress.step("quantize and write"):
            written = build.toolchain.write(self._plans, build.pending, files)

        components = {}
        operators: Counter[str] = Counter()
        for name, graph in written.items():
            components[name] = graph.component
            operators.update(graph.operators)
            build.program.warnings += graph.warnings
        record = StoredModel(
            components=tuple(components),
            precision="+".join(sorted(operators, key=len)) or "float",
            weights=files.portable,
        )
        return WrittenModel(record, components, self._changes(operators))

    def check(self, build: Build, loader: Loader) -> None:
        with progress.step("run the reference"):
            self._check = ClosingCheck(
                self._plans,
                loader,
                self._originals,
                self.judge_answers(loader),
                self.close_enough_db(),
                keeps_integers=build.toolchain.policy.keeps_given_integers,
            )

    def mend(self, build: Build) -> bool:
        if not self._may_retry or not self._last_check.leave_extremes_to_the_cpu():
            return False
        settle_ranges(self._plans, build.toolchain)
        self._count_retry()
        return True

    def emulator_feeds(self) -> Mapping[str, Sequence[Sample]]:
        return self._last_check.feeds()

    def replan_refused(self, build: Build) -> bool:
        if not self._may_retry:
            return False
        names = []
        for plan in self._plans:
            for node in plan.learn(build.toolchain.refusals(plan)):
                name = f'"{origin(node)}" ({node.op_type})'
                if name not in names:
                    names.append(name)
        if not names:
            return False
        listed = ", ".join(names[:_MOST_NAMED_NODES])
        warning = f"The compiler refused {listed} as first planned, so it has another precision or place."
        build.program.warnings.append(warning)
        self._count_retry()
        return True

    def repair_miscomputed(self, build: Build, emulated: Emulated) -> bool:
        if not self._may_retry:
            return False
        repairs = []
        for check in self._last_check.miscomputed(emulated):
            node = build.toolchain.miscomputed(check.plan, check.most_telling_sample)
            if node is not None:
                repairs.append(repair_miscomputed(check.plan, node))
        if not repairs:
            return False
        settle_ranges(self._plans, build.toolchain)
        build.program.warnings += repairs
        self._count_retry()
        return True

    def outcome(self, emulated: Emulated) -> ModelOutcome:
        sample_run, judgement = self._last_check.result(emulated)
        return ModelOutcome(judgement, sample_run=sample_run, warnings=self._last_check.warnings)

    @property
    def _last_check(self) -> ClosingCheck:
        assert self._check is not None, "a model is checked before it is mended or compiled"
        return self._check

    @property
    def _may_retry(self) -> bool:
        return self._retries < MOST_COMPILER_ROUNDS

    def _count_retry(self) -> None:
        self._retries += 1
        # On Windows, the files that the check has mapped could not be removed.
        self._check = None

    def _changes(self, operators: Mapping[str, int]) -> Changes:
        fallbacks = []
        rewrites: Counter[str] = Counter()
        costs: dict[str, RepairCost] = {}
        for plan in self._plans:
            fallbacks += plan.fallbacks()
            rewrites += plan.history.counts
            for name, cost in plan.history.costs.items():
                costs[name] = costs.get(name, RepairCost(0, 0)) + cost
        return Changes(
            operators=dict(operators),
            fallbacks=tuple(StoredFallback.of(node) for node in dict.fromkeys(fallbacks)),
            rewrites=rewrites,
            repair_costs={name: StoredRepairCost.of(cost) for name, cost in costs.items()},
            candidates=tuple(StoredCandidate.of(candidate) for candidate in self._choice.candidates),
        )


def precision_requests(
    component: Component, toolchain: Toolchain, recipe: Recipe, *, has_data: bool
) -> PrecisionRequests:
    has_ranges = has_data or component.came_quantized
    return PrecisionRequests(toolchain.policy.precisions(recipe, has_ranges=has_ranges), component.choices)


def rewrite_and_place(component: Component, toolchain: Toolchain, requests: PrecisionRequests) -> Plan:
    sparingly = toolchain.policy.keeps_given_integers and component.came_quantized
    history = rewrite_graph(component.model.graph, toolchain.rules, requests, sparingly=sparingly)
    plan = Plan(component, toolchain.rules, requests, history)
    plan.decide()
    return plan


def settle_ranges(plans: Sequence[Plan], toolchain: Toolchain) -> None:
    if any(plan.component.samples and toolchain.policy.needs_ranges(plan) for plan in plans):
        calibrate(plans)
    for plan in plans:
        toolchain.policy.settle(plan, has_data=plan.component.samples is not None)


def _count_weights(components: Sequence[Component]) -> int:
    """A tensor that several graphs share counts once."""
    sizes = {}
    for component in components:
        for value in component.model.graph.initializers.values():
            if value.const_value is not None:
                sizes[id(value.const_value)] = value.const_value.size
    return sum(sizes.values())


def _largest_activation(components: Sequence[Component]) -> int:
    largest = 0
    for component in components:
        for node in component.model.graph:
            for value in node.outputs:
                if is_static(value):
                    largest = max(largest, math.prod(dims(value)))
    return largest
