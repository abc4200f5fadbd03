"""The list of commands."""

import warnings
from collections.abc import Callable
from typing import Annotated

import typer

from inlay import resources
from inlay.cli.building import build, cache, check, compile_, export, targets, verify
from inlay.cli.common import show_python_warning
from inlay.cli.process import treat_sigterm_as_an_interrupt
from inlay.cli.running import bench, doctor, run, serve
from inlay.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"inlay {__version__}")
        raise typer.Exit


@app.callback()
def inlay(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Put a neural network on an edge NPU, and prove that the result is right."""


_EXAMPLES: dict[Callable[..., None], list[str]] = {
    targets: ["targets", "targets snapdragon-x-elite --toml"],
    check: ["check model.onnx --target snapdragon-x-elite", "check model.tflite --target imx93 --target imxrt700"],
    build: [
        "build HuggingFaceTB/SmolLM2-135M-Instruct --target x-elite -o smol",
        "build model.onnx --target x-elite --calibration samples.npz -o bundle",
    ],
    compile_: ["compile bundle --target snapdragon-8-gen-3"],
    verify: ["verify smol", "verify bundle --input other.npz --html accuracy.html"],
    run: ['run smol --prompt "Name three rivers."', "run bundle --input samples.npz -o results.npz"],
    bench: ["bench bundle", "bench bundle --layers"],
    export: ["export bundle -o app --for device"],
    serve: ["serve smol --port 8000"],
    cache: ["cache --clear"],
    doctor: ["doctor"],
}
for command, examples in _EXAMPLES.items():
    lines = "".join(f"\n  inlay {example}" for example in examples)
    # A paragraph that starts with \b keeps its lines.
    app.command(command.__name__.rstrip("_"), epilog=f"\b\nExample{'s' * (len(examples) > 1)}:{lines}")(command)


def main() -> None:
    resources.process_is_ours.set()
    treat_sigterm_as_an_interrupt()
    warnings.showwarning = show_python_warning
    app(prog_name="inlay")
