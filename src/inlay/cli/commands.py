"""The list of commands."""

import sys
import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from inlay import resources
from inlay.cli import interrupts
from inlay.cli.build import build_command
from inlay.cli.building import cache, check, compile_, export, targets, verify
from inlay.cli.common import show_python_warning
from inlay.cli.process import use_utf8_on_windows, working
from inlay.cli.running import bench, doctor, run, serve
from inlay.version import __version__


def _print_version(asked: bool) -> None:
    if asked:
        print(f"inlay {__version__}")
        raise typer.Exit


def inlay(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put a neural network on an edge NPU, and prove that the result is right."""


_EXAMPLES = {
    "targets": ["targets", "targets snapdragon-x-elite --toml"],
    "check": ["check model.onnx --target snapdragon-x-elite", "check model.tflite --target imx93 --target imxrt700"],
    "build": [
        "build HuggingFaceTB/SmolLM2-135M-Instruct --target x-elite -o smol",
        "build model.onnx --target x-elite --calibration samples.npz -o bundle",
    ],
    "compile": ["compile bundle --target snapdragon-8-gen-3"],
    "verify": ["verify smol", "verify bundle --input other.npz --html accuracy.html"],
    "run": ['run smol --prompt "Name three rivers."', "run bundle --input samples.npz -o results.npz"],
    "bench": ["bench bundle", "bench bundle --layers"],
    "export": ["export bundle -o app --for device"],
    "serve": ["serve smol --port 8000", "serve smol embedder reranker ears"],
    "cache": ["cache --clear"],
    "doctor": ["doctor"],
}


def make_app(*, with_task_options: bool) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(inlay)
    build = build_command(with_task_options=with_task_options)
    commands: list[Callable[..., None]] = [
        targets,
        check,
        build,
        compile_,
        verify,
        run,
        bench,
        export,
        serve,
        cache,
        doctor,
    ]
    for command in commands:
        name = command.__name__.rstrip("_")
        app.command(name, epilog=_epilog(_EXAMPLES[name]))(command)
    return app


def _epilog(examples: list[str]) -> str:
    # A paragraph that starts with \b keeps its lines.
    lines = ["\b", "Examples:" if len(examples) > 1 else "Example:"]
    for example in examples:
        lines.append(f"  inlay {example}")
    return "\n".join(lines)


def main() -> None:
    resources.process_is_ours.set()
    interrupts.install_handlers()
    use_utf8_on_windows()
    warnings.showwarning = show_python_warning
    if sys.argv[1:2] == ["build"]:
        # Loading the tasks' libraries can print, fail or be interrupted, as the command's own work can.
        with working(as_json="--json" in sys.argv):
            app = make_app(with_task_options=True)
    else:
        app = make_app(with_task_options=False)
    app(prog_name="inlay")
