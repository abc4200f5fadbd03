"""`inlay build`, whose options are those that the tasks declare."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from inlay.cli.common import AsJson, ChipName, RecipeFile, TaskName, show
from inlay.cli.process import working


def build(
    model: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="A hub name or a folder, or .onnx, .tflite or .pt2 files."),
    ] = None,
    target: ChipName = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="DIR", help="The bundle's folder.")] = None,
    task: TaskName = None,
    recipe: RecipeFile = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Quantize and compile a model for a chip.

    The result is a bundle: a folder that the other commands take. Language and text models are calibrated on built-in
    text. Other models need --calibration to be quantized.
    """
    with working(as_json=as_json):
        from inlay.pipeline.build import build

        result = build(model, target=target, output=output, task=task, recipe=recipe, **options)
        show(result, as_json)
    if result.verdict == "wrong":
        raise typer.Exit(1)


def build_command(*, with_task_options: bool) -> Callable[..., None]:
    """The command as typer reads it. Finding the tasks loads their libraries, which the list of commands can skip."""

    def command(**arguments: Any) -> None:
        build(**arguments)

    *parameters, as_json, _ = inspect.signature(build).parameters.values()
    if with_task_options:
        parameters += _task_parameters()
    parameters.append(as_json)

    command.__name__ = build.__name__
    command.__doc__ = build.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def _task_parameters() -> list[inspect.Parameter]:
    from inlay.tasklib.recipes import flag_name, flag_of, option_fields

    parameters = []
    for name, field in option_fields().items():
        flag = flag_of(field)
        if flag is None:
            continue
        spelled = flag_name(name)
        if flag.has_opposite:
            spelled += f"/{flag_name(f'no_{name}')}"
        option = typer.Option(spelled, metavar=flag.metavar, help=flag.help)
        annotation = Annotated[flag.type | None, option]  # type: ignore[name-defined]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)
        )
    return parameters
