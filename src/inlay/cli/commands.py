"""The list of commands."""

from typing import Annotated

import typer

from inlay.cli.building import build, cache, check, compile_, export, targets, verify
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


for command in (targets, check, build, compile_, verify, run, bench, export, serve, cache, doctor):
    app.command(command.__name__.rstrip("_"))(command)


def main() -> None:
    treat_sigterm_as_an_interrupt()
    app(prog_name="inlay")
