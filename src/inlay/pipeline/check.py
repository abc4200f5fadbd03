"""`inlay check`: where each node of a model runs and why, before any data or slow work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inlay import resources
from inlay.backends.registry import toolchain_for
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.load.recipe import Recipe
from inlay.pipeline import steps
from inlay.pipeline.recipes import FixedInputs, ShapeOption, TargetOption, TorchModule, gather, target_of
from inlay.place.explain import Explanation
from inlay.results import CheckResult, Comparison
from inlay.targets.spec import Chip
from inlay.tasklib.networks.model import precision_requests, rewrite_and_place


def check(
    model: PathLike | TorchModule | None = None,
    *,
    target: TargetOption | Sequence[TargetOption] | None = None,
    shape: ShapeOption | None = None,
    precision: str | None = None,
    recipe: PathLike | None = None,
    require_npu: bool = False,
    ask_compiler: bool = False,
    set: FixedInputs | None = None,
    task: str | None = None,
    example_inputs: Any = None,
) -> CheckResult | Comparison:
    """Explain a model as it stands, and as `build` will leave it when it has data. A list of chips compares them."""
    targets: Sequence[object] = (target or [None]) if isinstance(target, list | tuple) else [target]
    with as_file(model, example_inputs) as source:
        options = {"model": source, "shape": shape, "set": set, "precision": precision, "task": task}
        recipes = [gather(recipe, target=each, **options) for each in targets]
        chips = list(map(target_of, recipes))
        results = [_check(*each, require_npu, ask_compiler) for each in zip(recipes, chips, strict=True)]
    if not isinstance(target, list | tuple):
        return results[0]
    warnings = tuple(f"{result.target}: {warning}" for result in results for warning in result.warnings)
    passed = all(result.passed for result in results) if require_npu else None
    return Comparison(results[0].model, tuple(results), passed, warnings)


@resources.without_garbage_collection()
def _check(recipe: Recipe, chip: Chip, require_npu: bool, ask_compiler: bool) -> CheckResult:
    toolchain = toolchain_for(chip)
    _, program = steps.open_program(recipe, toolchain, for_check=True)
    *others, component = program.components  # Of the lengths that a task has chosen, the longest asks most.
    if others and (recipe.shape or len(recipe.model) > 1):
        raise InputError("check explains one model at one set of shapes.", "check each by itself")
    requests = precision_requests(component, toolchain, recipe, has_data=True)
    explanation = Explanation(component, toolchain.rules, requests)
    plan = rewrite_and_place(component, toolchain, requests)
    toolchain.policy.settle(plan, has_data=True)
    forecast = toolchain.forecast(plan, ask_compiler=ask_compiler)
    result = explanation.result(plan, forecast, recipe.precision, require_npu=require_npu)
    return replace(result, warnings=(*program.warnings, *result.warnings))
