"""`inlay check`: where each node of a model runs and why, before any data or slow work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from inlay import resources
from inlay.backends.registry import toolchain_for
from inlay.component import Component
from inlay.errors import InputError
from inlay.files import PathLike
from inlay.load.pytorch.live import as_file
from inlay.load.recipe import Recipe
from inlay.pipeline import steps
from inlay.pipeline.recipes import FixedInputs, ShapeOption, TargetOption, TorchModule, gather, target_of
from inlay.place.explain import Explanation
from inlay.results import CheckResult, Comparison
from inlay.targets.spec import Chip
from inlay.tasklib.networks.model import precision_requests, rewrite_and_place, settle_ranges
from inlay.tasklib.program import Program
from inlay.tasklib.tools import ReadsSamples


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
    calibration: PathLike | Sequence[PathLike] | None = None,
    signature: str | None = None,
    example_inputs: Any = None,
) -> CheckResult | Comparison:
    """Say where each node of a model runs and why, as it stands and as `build` will leave it when it has data.

    Args:
        model: A hub name, a folder, an `nn.Module`, or an .onnx, .tflite or .pt2 file.
        target: A chip's name, a .toml file that describes one, or a `Target`. A list of them compares the chips.
        shape: The shapes of dynamic inputs, or the sizes of named dimensions.
        precision: "auto", "w8a8", "w8a16" or "fp16".
        recipe: A TOML file, which gives any of the arguments that the call leaves out.
        require_npu: The result has not `passed` if `build` would leave a node on the CPU, or refuse the model.
        ask_compiler: Also compile the repaired graph, and name any node that fails it.
        set: Values for the inputs that are to become constants.
        task: What the model is for. By default its own files decide.
        calibration: The samples that `build` will get. They give open inputs their shapes, and settle the places that
            depend on values.
        signature: Of a TFLite file's several signatures, the one to explain.
        example_inputs: The inputs with which an `nn.Module` is exported.

    Returns:
        The result, whose fields are the keys of `inlay check --json`.
    """
    with as_file(model, example_inputs) as source:
        options = {"model": source, "shape": shape, "set": set, "precision": precision, "task": task}
        options |= {"calibration": calibration, "signature": signature}
        if not isinstance(target, list | tuple):
            settings = gather(recipe, target=target, **options)
            return _check(settings, target_of(settings), require_npu, ask_compiler)

        # With an empty list, the recipe names the chip. A chip that is unknown is refused before any other is checked.
        recipes = [gather(recipe, target=name, **options) for name in target or [None]]
        chips = [target_of(settings) for settings in recipes]
        results = []
        for settings, chip in zip(recipes, chips, strict=True):
            results.append(_check(settings, chip, require_npu, ask_compiler))

    warnings = []
    for result in results:
        for warning in result.warnings:
            warnings.append(f"{result.target}: {warning}")
    passed = None
    if require_npu:
        passed = all(result.passed for result in results)
    return Comparison(results[0].model, tuple(results), passed, tuple(warnings))


@resources.without_garbage_collection()
def _check(recipe: Recipe, chip: Chip, require_npu: bool, ask_compiler: bool) -> CheckResult:
    toolchain = toolchain_for(chip)
    task, program = steps.open_program(recipe, toolchain, for_check=True)
    component = _only_component(program, recipe)
    tools = task.tools()
    refusal = None
    if isinstance(tools, ReadsSamples):
        try:
            tools.refuse_unbuildable(program)
        except InputError as error:
            refusal = error.cause
        if recipe.calibration and not refusal:
            tools.add_samples(program)

    requests = precision_requests(component, toolchain, recipe, has_data=True)
    explanation = Explanation(component, toolchain.rules, requests)
    plan = rewrite_and_place(component, toolchain, requests)
    open_to_samples = []
    if component.samples and not plan.fallbacks("unwritable"):
        settle_ranges([plan], toolchain)
    else:
        toolchain.policy.settle(plan, has_data=True)
        open_to_samples = toolchain.policy.open_to_samples(plan)
    forecast = toolchain.forecast(plan, ask_compiler=ask_compiler and not refusal)
    forecast = replace(forecast, refusal=refusal or forecast.refusal, open_to_samples=open_to_samples)
    result = explanation.result(plan, forecast, recipe.precision, require_npu=require_npu)
    return replace(result, warnings=(*program.warnings, *result.warnings))


def _only_component(program: Program, recipe: Recipe) -> Component:
    *others, component = program.components  # Of the lengths that a task has chosen, the longest asks most.
    if len(program.recipe.signature) > 1:
        names = ", ".join(program.recipe.signature)
        raise InputError(f"check explains one signature, and there are {names}.", "choose one with --signature")
    if others and (recipe.shape or len(recipe.model) > 1):
        raise InputError("check explains one model at one set of shapes.", "check each by itself")
    return component
